"""Alternatives that are held as columns read as the list that they stand for."""

from dataclasses import replace

from tests.support.chat_models import sample_of
from trueroll.core import Alternatives, Candidate, Sample
from trueroll.core.result import ChosenOnly


def test_columns_are_indexed_cut_joined_and_compared_as_a_list_is():
    listed = [Alternatives(Candidate(9, -0.125, 2)), Alternatives(Candidate(8, -0.25, None))]
    plain = sample_of([9, 8], alternatives=listed)
    columns = replace(plain, alternatives=ChosenOnly([9, 8], [-0.125, -0.25], [2, None]))

    assert (columns, columns.head(1)) == (plain, plain.head(1))
    assert columns.alternatives[-1] == listed[-1]
    assert columns.alternatives != listed[::-1]
    for other in (columns, plain):
        assert Sample.join([columns, other]).alternatives == listed * 2
