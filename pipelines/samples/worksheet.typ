// A one-page worksheet for the prime that is given as the input "prime".
#import "style.typ": article, claim, gold
#let p = int(sys.inputs.at("prime", default: "7"))
#let units = range(1, p)
#let inverse(a) = units.find(b => calc.rem(a * b, p) == 1)
#let squares = units.map(a => calc.rem(a * a, p)).dedup().sorted()

#show: article.with(
  [Multiplying modulo #p],
  [A worksheet on remainders, and on why a prime modulus lets us divide.],
)

= The table

To multiply two numbers modulo #p, multiply them as usual and keep the remainder after division by #p. For example,
$#(p - 1) times #(p - 2) = #((p - 1) * (p - 2))$, which leaves the remainder 2.

#figure(
  table(
    columns: p, inset: 4pt, align: right,
    fill: (x, y) => if calc.rem(x * y, p) == 1 { gold.lighten(60%) },
    $times$, ..units.map(b => [*#b*]),
    ..units.map(a => ([*#a*], ..units.map(b => [#calc.rem(a * b, p)]))).flatten(),
  ),
  caption: [Products modulo #p. The shaded entries are equal to 1.],
)

#claim[Inverses][
  Each row contains every number from 1 to #(p - 1) exactly once. So each $a$ has exactly one inverse $b$, for which
  $a b equiv 1 space (mod #p)$. The inverse of 2 is #inverse(2), and the inverse of 3 is #inverse(3).
]

= Exercises

+ Solve $3 x equiv 4 space (mod #p)$ by multiplying both sides by the inverse of 3.
+ The diagonal contains only the numbers #squares.map(str).join(", ", last: " and "). Why does each appear twice?
+ Pair each number with its inverse to show that $#(p - 1)! equiv -1 space (mod #p)$.
