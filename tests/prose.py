"""A rendered page of prose, in any colours."""

import pymupdf

from maple_data.pages.render import render_page

LINE = "Every group of prime order p is cyclic, and 3.14 < 22/7 holds (see Lemma 4). "


def prose(paper=(1, 1, 1), pens=((0, 0, 0),), font="tiro"):
    sheet = pymupdf.open().new_page()
    sheet.draw_rect(sheet.rect, color=None, fill=paper)
    for i in range(12):
        line = LINE[3 * i :] + LINE[: 3 * i]
        sheet.insert_text((72, 72 + 14.3 * i), line, fontname=font, fontsize=11, color=pens[i % len(pens)])
    return render_page(sheet)
