#import "style.typ": gold, plot
#let (paper, chalk, sky) = (rgb("#1b2130"), rgb("#e8ecf4"), rgb("#6cc5d9"))
#set document(title: [How surprising is a coin?], date: none)
#set page(paper: "presentation-16-9", fill: paper, margin: (x: 24mm, y: 18mm))
#set text(font: "Libertinus Serif", size: 22pt, fill: chalk)
#set list(spacing: 1em, marker: text(fill: gold)[•])
#show heading: it => block(below: 1.1em, text(fill: gold, size: 32pt, it.body))

= How surprising is a coin?

#grid(
  columns: (1fr, auto), gutter: 24pt, align: horizon,
  [
    - An event of probability $p$ brings $-log_2 p$ bits of surprise.
    - _Entropy_ is the surprise that we expect:
    $ H(p) = -p log_2 p - (1-p) log_2 (1-p) $
    - A fair coin is worth one bit, and a sure one nothing.
  ],
  plot(
    240pt, 220pt, (0, 1), (0, 1.05), axis: chalk,
    ((p => (p, 1 - p).map(q => if q > 0 { -q * calc.log(q, base: 2) } else { 0 }).sum(), 2.5pt + sky),),
    x-ticks: ((0, $0$), (0.5, $0.5$), (1, $1$)), y-ticks: ((1, $1$),),
  ),
)

#pagebreak()

= Paying for a wrong belief

- If outcomes follow $p$ and we believe $q$, our mean surprise is the _cross-entropy_:
$ -sum_x p(x) log_2 q(x) = H(p) + underbrace(sum_x p(x) log_2 (p(x)) / (q(x)), "never negative") $
- The excess is zero only when $q = p$, so the truth is the cheapest belief.
- Training a language model lowers this very sum, one token at a time.
