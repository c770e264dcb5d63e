#import "style.typ": *
#show: article.with(font: "New Computer Modern")[Square roots by following tangents][
  Newton's method, and why each step doubles the correct digits.
]

= The idea

We want a number $r$ with $f(r) = 0$, and we have a guess $x_0$. Near the guess, a smooth curve is almost a
straight line, and we know where a line meets the axis. So we slide down the tangent and guess again:
$ x_(n+1) = x_n - f(x_n) / (f'(x_n)). $
For $f(x) = x^2 - a$ the step has a plain meaning. If $x_n$ is too large to be $sqrt(a)$, then $a \/ x_n$ is
too small, and the method takes their mean:
$ x_(n+1) = 1 / 2 (x_n + a / x_n). $ <step>

#let tangent(at) = x => 2 * at * x - at * at - 2
#figure(
  plot(
    300pt, 150pt, (0.5, 3.2), (-2, 8.5),
    ((x => 0, 0.6pt + ink), (tangent(3), 1pt + gold), (tangent(11 / 6), 1pt + teal), (x => x * x - 2, 1.4pt + maple)),
    x-ticks: ((3, $x_0$), (11 / 6, $x_1$), (193 / 132, $x_2$)), y-ticks: ((0, $0$), (4, $4$), (8, $8$)),
  ),
  caption: [Two tangents to $y = x^2 - 2$, starting from $x_0 = 3$.],
)

= How fast it is

#claim[Theorem][
  Let $a > 0$ and $x_0 > sqrt(a)$. Then the errors $e_n = x_n - sqrt(a)$ are positive, fall to zero, and obey
  $e_(n+1) <= e_n^2 \/ (2 sqrt(a))$.
]

_Proof._ Subtract $sqrt(a)$ from both sides of @step and complete the square:
$ e_(n+1) = (x_n^2 - 2 x_n sqrt(a) + a) / (2 x_n) = e_n^2 / (2 x_n). $
The right side is positive, so every $x_n$ exceeds $sqrt(a)$, which gives the bound. Since $e_n < x_n$, each
error is also less than half the one before, and the errors fall to zero. #h(1fr) $qed$

#pagebreak()

= The digits

An error of $10^(-3)$ becomes one of about $10^(-6)$, and then $10^(-12)$. Halving an interval gains one binary
digit a step, and would need some forty steps to do what these few do.

#let guesses = range(5).fold((3.0,), (xs, _) => xs + ((xs.last() + 2 / xs.last()) / 2,))
#figure(
  table(
    columns: 3, align: (right, left, right), $n$, $x_n$, [Correct decimals],
    ..for (n, x) in guesses.enumerate() {
      let decimals = calc.max(0, calc.floor(-calc.log(x - calc.sqrt(2))))
      ([#n], [#calc.round(x, digits: 12)], [#decimals])
    },
  ),
  caption: [Five steps toward $sqrt(2)$.],
)

The theorem also says when to stop. In exact arithmetic the guesses only fall, so the first one that fails to
fall has reached the limit of the machine's precision.

#block(width: 100%, inset: 10pt, fill: luma(245), ```python
def square_root(a):
    x = max(a, 1.0)
    while (better := (x + a / x) / 2) < x:
        x = better
    return x
```)

= When it fails

The parabola is a kind case. On $f(x) = x^3 - 2x + 2$, the guess $0$ leads to $1$, and $1$ leads back to $0$, for
ever. At a double root the slope vanishes along with the value, and the error merely halves. With several
unknowns the slope becomes a matrix, and each step solves a linear system:
$ mat(partial_x f, partial_y f; partial_x g, partial_y g) vec(Delta x, Delta y) = -vec(f, g). $

= Exercises

+ Apply the method to $f(x) = 1 \/ x - a$, and so find reciprocals without dividing.
+ Show that on $f(x) = root(3, x)$ every step doubles the distance from the root.
+ Starting from $x_0 = 3 \/ 2$, show that each guess $p \/ q$ for $sqrt(2)$ has $p^2 - 2 q^2 = 1$.
