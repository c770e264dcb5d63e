"""Small real PDFs, sound and hostile."""

import pymupdf


def pdf_bytes(*pages, **save_options):
    """A page for each item: its text, None for a blank page, or a function that draws on the page."""
    document = pymupdf.open()
    for content in pages:
        page = document.new_page(width=300, height=400)
        if callable(content):
            content(page)
        elif content is not None:
            assert page.insert_textbox((20, 20, 280, 380), content, fontsize=11) >= 0
    return document.tobytes(no_new_id=True, **save_options)


def write_pdf(path, *pages, **save_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pdf_bytes(*pages, **save_options))
    return path


def write_book(path, count):
    return write_pdf(path, *(f"{path.stem} page {number}" for number in range(count)))


def locked(password):
    return {"encryption": pymupdf.PDF_ENCRYPT_AES_256, "user_pw": password, "owner_pw": "owner"}


def _stream(document, dictionary, data):
    xref = document.get_new_xref()
    document.update_object(xref, dictionary)
    document.update_stream(xref, data)
    return xref


def _draw_object(page, xref):
    page.parent.xref_set_key(page.xref, "Resources", f"<</XObject<</X {xref} 0 R>>>>")
    page.set_contents(_stream(page.parent, "<<>>", b"100 0 0 100 0 0 cm /X Do"))


def _nested_forms(page, leaf):
    """Twelve levels of forms that each draw the next ten times."""
    form = "<</Type/XObject/Subtype/Form/BBox[0 0 1 1]{}>>"
    xref = _stream(page.parent, form.format(""), leaf)
    for _ in range(12):
        xref = _stream(page.parent, form.format(f"/Resources<</XObject<</X {xref} 0 R>>>>"), b"/X Do " * 10)
    _draw_object(page, xref)


def hangs(page):
    _nested_forms(page, b"q Q")


def eats_memory(page):
    _nested_forms(page, b"0 0 m " + b"1 0 l 0 1 l " * 20_000 + b"f")


def huge_image(page):
    image = (
        "<</Type/XObject/Subtype/Image/Width 60000/Height 60000/BitsPerComponent 8/ColorSpace/DeviceGray>>"
    )
    _draw_object(page, _stream(page.parent, image, b"\0" * 100))


def broken_stream(page):
    xref = _stream(page.parent, "<<>>", b"x")
    page.parent.update_stream(xref, b"these bytes are not deflated", compress=False)
    page.parent.xref_set_key(xref, "Filter", "/FlateDecode")
    page.set_contents(xref)


def missing_object(page):
    """Its name is not UTF-8, and MuPDF's warning quotes it."""
    page.set_contents(_stream(page.parent, "<<>>", b"/Im#E9 Do"))


def missing_stream(page):
    page.parent.xref_set_key(page.xref, "Contents", f"{page.parent.get_new_xref()} 0 R")


def drawn_page(*operations, width=612, height=792):
    """A page with the given content stream. /F is Helvetica, and y runs upwards."""
    page = pymupdf.open().new_page(width=width, height=height)
    page.insert_font("helv")
    font = page.get_fonts()[0][0]
    page.parent.xref_set_key(page.xref, "Resources", f"<</Font<</F {font} 0 R>>>>")
    page.set_contents(_stream(page.parent, "<<>>", "\n".join(operations).encode("latin-1")))
    return page.parent.reload_page(page)


def text_at(x, y, text, size=11):
    """An operation for `drawn_page`."""
    return f"BT /F {size} Tf {x:.3f} {y:.3f} Td ({text}) Tj ET"


def with_type3_font(page, names, scale=1):
    """Make /F a font of bars 0.5 em wide, whose em is `scale` times its nominal size. `names` maps codes."""
    document = page.parent
    bar = _stream(document, "<<>>", b"550 0 50 0 500 700 d1 50 0 450 700 re f")
    procedures = "".join(f"/{name} {bar} 0 R" for name in names.values())
    differences = " ".join(f"{code} /{name}" for code, name in names.items())
    font, unit = document.get_new_xref(), f"{scale / 1000:f}"
    document.update_object(
        font,
        f"<</Type/Font/Subtype/Type3/FontBBox[0 0 550 700]/FontMatrix[{unit} 0 0 {unit} 0 0]"
        f"/CharProcs<<{procedures}>>/Encoding<</Differences[{differences}]>>"
        f"/FirstChar 0/LastChar 127/Widths[{'550 ' * 128}]>>",
    )
    document.xref_set_key(page.xref, "Resources/Font/F", f"{font} 0 R")
    return document.reload_page(page)
