"""diffrax, optimistix and lineax. Their default is to raise an error when a solve fails."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.harness import floats
from tests.libraries import job, times


def oscillator(t, y, damping):
    return jnp.stack([y[1], -y[0] - damping * y[1]])


def decay(n):
    return times(n), 2 * np.exp(-0.7 * times(n)) + 0.02 * floats(n)


def residuals(p, data):
    t, y = data
    return p[0] * jnp.exp(-p[1] * t) - y


def square_system(n):
    a = floats(n, n) - 0.5
    return a @ a.T / n + np.eye(n, dtype=np.float32), floats(n)


@job("diffrax", "`SaveAt(ts=)`", "n", retraced=True)
def diffrax_save_at():
    import diffrax

    def solve(ts):
        term, saveat = diffrax.ODETerm(oscillator), diffrax.SaveAt(ts=ts)
        y0 = jnp.array([1.0, 0.0])
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, ts[-1], 0.1, y0, 0.3, saveat=saveat).ys

    return solve, lambda n: (times(n),)


@job("diffrax", "A PID controller, over a state of any size", "n", retraced=True)
def diffrax_pid():
    import diffrax

    def solve(y0):
        term = diffrax.ODETerm(lambda t, y, _: jnp.roll(y, 1) - 2 * y + jnp.sin(y.mean() + t))
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-6)
        solution = diffrax.diffeqsolve(
            term, diffrax.Dopri5(), 0, 2, None, y0, stepsize_controller=controller
        )
        return solution.ys, solution.stats["num_steps"]

    return solve, lambda n: (floats(n),)


@job("diffrax", "A neural CDE, on a cubic interpolation", "n", "n, _", is_eager=True)
def diffrax_cde():
    import diffrax
    import equinox as eqx

    mlp = eqx.nn.MLP(3, 6, 4, 1, final_activation=jnp.tanh, key=jax.random.key(0))

    def solve(ts, xs):
        control = diffrax.CubicInterpolation(ts, diffrax.backward_hermite_coefficients(ts, xs))
        term = diffrax.ControlTerm(lambda t, y, _: mlp(y).reshape(3, 2), control).to_ode()
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), ts[0], ts[-1], 0.05, jnp.ones(3)).ys

    return solve, lambda n: (times(n), floats(n, 2))


@job("diffrax", "An SDE, on a Brownian tree", "n")
def diffrax_sde():
    import diffrax
    import lineax as lx

    def solve(y0):
        path = diffrax.VirtualBrownianTree(0, 1, 0.05, y0.shape, jax.random.key(0))
        noise = diffrax.ControlTerm(lambda t, y, _: lx.DiagonalLinearOperator(0.1 * y), path)
        terms = diffrax.MultiTerm(diffrax.ODETerm(lambda t, y, _: y.mean() - y), noise)
        return diffrax.diffeqsolve(terms, diffrax.Euler(), 0, 1, 0.1, y0).ys

    return solve, lambda n: (floats(n),)


@job("diffrax", "The gradient of a fit to a series", "n", "n", retraced=True)
def diffrax_gradient():
    import diffrax

    def loss(damping, ts, ys):
        term, saveat = diffrax.ODETerm(oscillator), diffrax.SaveAt(ts=ts)
        y0 = jnp.array([1.0, 0.0])
        fit = diffrax.diffeqsolve(term, diffrax.Heun(), 0, ts[-1], 0.1, y0, damping, saveat=saveat)
        return jnp.mean((fit.ys[:, 0] - ys) ** 2)

    return lambda ts, ys: jax.value_and_grad(loss)(0.3, ts, ys), decay


@job("optimistix", "Levenberg-Marquardt", "n", "n")
def optimistix_least_squares():
    import optimistix as optx

    def fit(t, y):
        solver = optx.LevenbergMarquardt(rtol=1e-5, atol=1e-5)
        return optx.least_squares(residuals, solver, jnp.ones(2), (t, y)).value

    return fit, decay


@job("optimistix", "BFGS", "n", "n")
def optimistix_bfgs():
    import optimistix as optx

    def loss(p, data):
        return jnp.mean(residuals(p, data) ** 2)

    def fit(t, y):
        return optx.minimise(loss, optx.BFGS(rtol=1e-5, atol=1e-5), jnp.ones(2), (t, y)).value

    return fit, decay


@job("optimistix", "Newton's method, with any number of unknowns", "n")
def optimistix_newton():
    import optimistix as optx

    def root(b):
        def equations(y, b):
            return y + 0.3 * jnp.tanh(jnp.roll(y, 1)) - b

        return optx.root_find(equations, optx.Newton(1e-5, 1e-5), jnp.zeros_like(b), b).value

    return root, lambda n: (floats(n),)


@job("lineax", "A square system", "n, n", "n")
def lineax_square():
    import lineax as lx

    return lambda a, b: lx.linear_solve(lx.MatrixLinearOperator(a), b).value, square_system


@job("lineax", "Least squares, by QR", "n, _", "n")
def lineax_least_squares():
    import lineax as lx

    def solve(a, b):
        return lx.linear_solve(lx.MatrixLinearOperator(a), b, lx.QR()).value

    return solve, lambda n: (floats(n, 3), floats(n))


@job("lineax", "Conjugate gradients", "n, n", "n")
def lineax_cg():
    import lineax as lx

    def solve(a, b):
        operator = lx.MatrixLinearOperator(a, lx.positive_semidefinite_tag)
        return lx.linear_solve(operator, b, lx.CG(rtol=1e-5, atol=1e-5)).value

    return solve, square_system


@job("lineax", "A tridiagonal system", "n", "n")
def lineax_tridiagonal():
    import lineax as lx

    def solve(weights, b):
        off = jnp.tanh(weights[1:])
        return lx.linear_solve(lx.TridiagonalLinearOperator(3 + weights**2, off, -off), b).value

    return solve, lambda n: (floats(n, seed=1), floats(n))
