// What the sample documents share: colours, a page style, and a plain function plotter.

#let (ink, maple, teal, gold) = (rgb("#1d2433"), rgb("#b8372b"), rgb("#1f7a8c"), rgb("#d9961a"))

#let article(title, summary, columns: 1, font: "Libertinus Serif", body) = {
  set document(title: title, date: none)
  set page(paper: "a4", margin: (x: 22mm, y: 24mm), numbering: "1", columns: columns)
  set text(font: font, size: 11pt, fill: ink)
  set par(justify: true)
  set heading(numbering: "1")
  set math.equation(numbering: "(1)")
  set table(stroke: (_, y) => if y == 0 { (bottom: 0.6pt + ink) }, inset: (x: 8pt, y: 4pt))
  show heading: set text(fill: maple, size: 12.5pt)
  show heading: set block(above: 1.4em, below: 0.8em)
  show figure: set block(above: 1.3em, below: 1.3em)
  show figure.caption: set text(size: 9.5pt)
  place(top + center, float: true, scope: "parent", {
    text(size: 22pt, weight: "bold", title)
    block(width: 82%, above: 1.3em, below: 0.6em, emph(summary))
  })
  body
}

#let claim(name, body) = block(
  width: 100%, inset: 9pt, fill: teal.lighten(92%), stroke: (left: 2pt + teal), [*#name.* #body],
)

// Curves are (function, stroke) pairs. Ticks are (value, label) pairs.
#let plot(width, height, xs, ys, curves, x-ticks: (), y-ticks: (), axis: ink) = {
  let at(x, y) = ((x - xs.at(0)) / (xs.at(1) - xs.at(0)) * width, (ys.at(1) - y) / (ys.at(1) - ys.at(0)) * height)
  let label(point, dx, dy, body) = place(
    dx: point.at(0) + dx - 20pt, dy: point.at(1) + dy - 6pt,
    box(width: 40pt, height: 12pt, align(center + horizon, text(size: 0.8em, body))),
  )
  let faint = 0.4pt + axis.transparentize(80%)
  pad(left: 18pt, bottom: 14pt, box(width: width, height: height, stroke: (left: 0.6pt + axis, bottom: 0.6pt + axis), {
    for (x, body) in x-ticks {
      place(line(start: at(x, ys.at(0)), end: at(x, ys.at(1)), stroke: faint))
      label(at(x, ys.at(0)), 0pt, 0.8em, body)
    }
    for (y, body) in y-ticks {
      place(line(start: at(xs.at(0), y), end: at(xs.at(1), y), stroke: faint))
      label(at(xs.at(0), y), -1.1em, 0pt, body)
    }
    for (f, stroke) in curves {
      let inputs = range(401).map(i => xs.at(0) + i / 400 * (xs.at(1) - xs.at(0)))
      let points = inputs.filter(x => f(x) >= ys.at(0)).map(x => at(x, f(x)))
      place(curve(stroke: stroke, curve.move(points.first()), ..points.slice(1).map(curve.line)))
    }
  }))
}
