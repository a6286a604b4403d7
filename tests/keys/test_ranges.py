"""Whether a key covers the needed ranges, where several sizes move together."""

from warmpipe.keys import ranges
from warmpipe.keys.key import CallKey, TensorKey

PICTURE, PICTURE_IDS, TEXT, TEXT_IDS = (f"{name}.shape[0]" for name in ("a", "b", "c", "d"))


def test_a_size_that_equals_a_needed_one_follows_it():
    """Flux's conditions only say that the ids of the picture and the text are as many as both."""
    tensors = {name: TensorKey(["float32"], [None], "cpu") for name in "abcd"}
    tied = ["==", TEXT_IDS, ["-", ["+", PICTURE, TEXT], PICTURE_IDS]]
    served = {PICTURE: 1024, PICTURE_IDS: 1024, TEXT: 5, TEXT_IDS: 5}

    def gaps(*conditions):
        key = CallKey(tensors, {}, {}, [tied, [">=", TEXT_IDS, 1], *conditions])
        return ranges.gaps(key, served, {PICTURE: [256, 1024, 2304]})

    assert gaps() == []
    assert gaps([">=", PICTURE, 512])
