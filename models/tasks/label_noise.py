"""Estimates which labels are wrong, from out-of-fold predictions.

A weak model disagrees with many correct labels, so disagreement alone proves little. The labels are modelled
as a mixture: correct ones follow the model's probabilities, and a fraction (the noise rate) is drawn whatever
the text. The noise rate and the model's temperature are fitted by maximum likelihood, and Bayes' rule gives
each row's probability. Noise follows the class frequencies, so a rare class's hard rows do not pass for it.
"""

from collections.abc import Callable

import numpy as np

_NOISE_RATES = np.geomspace(1e-5, 0.6, 50)
_TEMPERATURES = np.geomspace(0.1, 4, 25)
# The noise rate is taken at the low end of its 95% profile-likelihood interval, so that a few hard rows in a
# small set are not mistaken for noise.
_LOG_LIKELIHOOD_DROP = 1.92
# A label counts as wrong above this probability. It exceeds one half because the probability is an estimate.
LIKELY_WRONG = 0.6

# Given a temperature, returns the likelihood of each row's label if it is correct, and if it is wrong.
type Likelihoods = Callable[[float], tuple[np.ndarray, np.ndarray]]


def probability_wrong(likelihoods: Likelihoods) -> np.ndarray:
    """Returns the posterior probability that each row's label is wrong."""
    by_temperature = [likelihoods(temperature) for temperature in _TEMPERATURES]
    log_likelihood = np.array(
        [[np.log(sum(_joint(rate, *pair))).sum() for pair in by_temperature] for rate in _NOISE_RATES]
    )
    lowest_rate = int(np.argmax(log_likelihood.max(axis=1) >= log_likelihood.max() - _LOG_LIKELIHOOD_DROP))
    correct, wrong = _joint(_NOISE_RATES[lowest_rate], *by_temperature[log_likelihood[lowest_rate].argmax()])
    return np.asarray(wrong / (correct + wrong))


def _joint(rate: float, if_correct: np.ndarray, if_wrong: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return (1 - rate) * if_correct + 1e-300, rate * if_wrong
