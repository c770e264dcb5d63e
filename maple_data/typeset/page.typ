// Draws a tree from tree.py, which arrives as JSON. This file is the only code that typst runs:
// a document is data to it, so nothing in one can call a function, read a file or import a package.

#let (width, height) = (210mm - 2 * 22mm, 297mm - 2 * 22mm)
#set document(date: none)
#set page(paper: "a4", margin: 22mm)
#set text(font: ("New Computer Modern", "Libertinus Serif", "Droid Sans Fallback"), size: 11pt, hyphenate: false)
#set par(justify: true, linebreaks: "simple")
#set table(stroke: 0.4pt)
#show math.equation: set text(font: ("New Computer Modern Math", "Droid Sans Fallback"))
#show raw: set text(font: ("DejaVu Sans Mono", "Droid Sans Fallback"))
#show raw: set par(justify: false)
#show table: set par(justify: false)
#show heading: set block(above: 1.4em, below: 0.9em)

#let point = $&$.body
#let wrappers = (
  sqrt: math.sqrt, cancel: math.cancel, phantom: hide, display: math.display, inline: math.inline,
  limits: math.limits, overline: math.overline, underline: math.underline, overparen: math.overparen,
  overbrace: math.overbrace, underbrace: math.underbrace,
  overbracket: math.overbracket, underbracket: math.underbracket,
  arrow: body => math.limits(math.stretch(body, size: 100% + 0.6em)),
  boxed: body => box(stroke: 0.4pt, inset: (x: 3pt), outset: (y: 3pt), {
    set text(top-edge: "bounds", bottom-edge: "bounds")
    math.equation(body)
  }),
)

#let formula(node) = {
  let kind = node.t
  if "s" in node {
    return if kind == "symbol" { [#symbol(node.s)] }
    else if kind == "text" { text(node.s) }
    else if kind == "op" { math.op(node.s) }
    else if kind == "upright" { math.upright(symbol(node.s)) }
    else if kind == "ordinary" { math.class("normal", symbol(node.s)) }
    else if kind == "big" { math.stretch(symbol(node.s), size: node.em * 1em) }
    else if kind == "middle" { math.mid(symbol(node.s)) }
    else if kind == "not" { math.class("relation", math.cancel(symbol(node.s))) }
  }
  if kind == "space" { return h(node.em * 1em) }
  let parts = ()
  for child in node.c { parts.push(formula(child)) }
  if kind == "row" { parts.sum(default: []) }
  else if kind == "attach" { math.attach(parts.first(), ..node.at.zip(parts.slice(1)).to-dict()) }
  else if kind == "frac" { math.frac(..parts) }
  else if kind == "fenced" { math.lr(parts.sum()) }
  else if kind == "root" { math.root(..parts.rev()) }
  else if kind == "accent" { math.accent(..parts, node.mark) }
  else if kind == "stack" { math.vec(delim: none, ..parts) }
  else if kind == "cells" { parts }
  else if kind == "table" {
    math.mat(delim: none, align: if node.left { left } else { center }, column-gap: 0.9em, row-gap: 0.35em, ..parts)
  } else if kind == "aligned" {
    let line(cells) = cells.chunks(2).map(pair => pair.map(math.display).join(point)).join(point + h(1.5em))
    math.mat(delim: none, row-gap: 0.6em, ..parts.map(cells => ([#line(cells)],)))
  } else { wrappers.at(kind)(..parts) }
}

// What is too large for the page is made smaller, never cut off.
#let fitted(body) = context {
  let size = measure(body)
  let factor = calc.min(0.96 * width / calc.max(size.width, 1pt), 0.96 * height / calc.max(size.height, 1pt))
  if factor < 1 { scale(factor * 100%, reflow: true, box(width: size.width, body)) } else { body }
}

#let styles = (emph: emph, strong: strong, strike: strike, underline: underline, sub: sub, super: super)

#let draw(nodes) = for node in nodes {
  if type(node) == str { text(node); continue }
  let kind = node.t
  if kind == "math" {
    let equation = math.equation(block: node.display, formula(node.layout))
    if not node.fit { equation } else if node.display { align(center, fitted(equation)) } else { box(fitted(equation)) }
  } else if kind == "para" { parbreak(); draw(node.c); parbreak() }
  else if kind == "break" { linebreak() }
  else if kind == "code" { raw(node.c.sum(default: "")) }
  else if kind == "listing" { raw(node.c.sum(default: ""), block: true) }
  else if kind == "heading" { heading(level: node.level, draw(node.c)) }
  else if kind == "quote" { pad(x: 1.5em, draw(node.c)) }
  else if kind == "rule" { line(length: 100%, stroke: 0.4pt) }
  else if kind == "item" { list(marker: node.marker, indent: 0.5em, draw(node.c)) }
  else if kind == "table" {
    let columns = node.c.first().c.len()
    set text(size: calc.clamp(9 / columns, 0.3, 1) * 1em)
    align(center, table(columns: columns, align: left, inset: 0.45em, ..node.c.map(row => row.c.map(cell => [#draw(cell.c)])).flatten()))
  } else { styles.at(kind)([#draw(node.c)]) }
}

#draw(json(bytes(sys.inputs.tree)))
