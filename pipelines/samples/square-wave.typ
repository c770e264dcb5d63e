#import "style.typ": *
#show: article.with(columns: 2)[Building a square wave from sines][
  Smooth waves can add up to a jump. We find their weights, watch the sum converge, and meet the overshoot
  that no number of terms removes.
]

#let partial(n) = x => 4 / calc.pi * range(n).map(k => calc.sin((2 * k + 1) * x) / (2 * k + 1)).sum()

= The weights

Let $f$ have period $2 pi$, with $f(x) = 1$ on $(0, pi)$ and $f(x) = -1$ on $(-pi, 0)$. Because $f$ is odd, no
cosine can help to build it, and we look for a sum of sines alone.

Sines of different frequencies are orthogonal: for whole numbers $m, n >= 1$,
$ 1 / pi integral_(-pi)^pi sin m x sin n x dif x = cases(1 quad & m = n, 0 & m != n.) $
So each weight can be read off without knowing the others, as a coordinate is read off a vector:
$ b_n = 2 / pi integral_0^pi sin n x dif x = 2 (1 - (-1)^n) / (pi n). $
The even weights vanish. The first $N$ odd ones give
$ S_N (x) = 4 / pi sum_(k=0)^(N-1) (sin (2k+1) x) / (2k+1). $ <sum>

#figure(
  plot(
    175pt, 125pt, (-calc.pi, calc.pi), (-1.45, 1.45),
    ((partial(1), 1pt + gold), (partial(3), 1pt + teal), (partial(12), 1pt + maple)),
    x-ticks: ((-calc.pi, $-pi$), (0, $0$), (calc.pi, $pi$)), y-ticks: ((-1, $-1$), (0, $0$), (1, $1$)),
  ),
  caption: [The sums of one (gold), three (blue) and twelve (red) terms.],
) <waves>

= Two sums for free

At $x = pi \/ 2$ the wave is flat and @sum tends to $1$. The sines there are $1$ and $-1$ in turn, so
$ 1 - 1 / 3 + 1 / 5 - 1 / 7 + dots.c = pi / 4. $
The mean square of $f$ is $1$, and each term carries half the square of its weight. Adding these shares gives
$ 1 + 1 / 3^2 + 1 / 5^2 + 1 / 7^2 + dots.c = pi^2 / 8. $

= The overshoot

In @waves the ripples crowd toward each jump, but the tallest does not shrink. To find it, differentiate
@sum. The cosines collapse into one quotient,
$ S'_N (x) = 2 / pi dot (sin 2 N x) / (sin x), $
whose first zero is at $x = pi \/ 2N$. The height there is a Riemann sum, and so
$ lim_(N -> oo) S_N (pi / (2N)) = 2 / pi integral_0^pi (sin t) / t dif t approx 1.179. $

#figure(
  table(
    columns: 3, align: right, [Terms], [Peak at], [Height],
    ..for n in (1, 2, 4, 8, 32) {
      let x = calc.pi / (2 * n)
      ([#n], [#calc.round(x, digits: 3)], [#calc.round(partial(n)(x), digits: 4)])
    },
  ),
  caption: [The first peak moves, but it stays tall.],
)

#claim[The Gibbs phenomenon][
  Beside a jump, the partial sums overshoot by about nine per cent of the jump, however many terms they have.
]

This does not contradict convergence. Any fixed point is soon left behind by the peak, and the values there
settle down. What fails is _uniform_ convergence, as it must: a uniform limit of continuous functions has
no jumps.

= A cure

Average the partial sums instead of taking the last one. The averages weigh $f$ against a kernel that is never
negative, so they stay between $-1$ and $1$. The price is a softer edge, the same trade that every designer
of filters makes between sharpness and ringing.
