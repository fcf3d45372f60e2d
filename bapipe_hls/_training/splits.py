"""Chooses a data file's arrays by their names: x and y, x_train and y_train, valid_X, and so on."""

import re
from collections.abc import Sequence

from bapipe_hls._errors import InputError
from bapipe_hls._text import listed

_PLAIN, _TEST = "", "test"
_TRAINING = ("train", "training", "trn", "tr")
_HELD_OUT = (
    *("test", "testing", "tst", "te", "val", "valid", "validate", "validation"),
    *("dev", "eval", "evaluation", "heldout", "holdout"),
)
_JOINT = r"[-_./ ]"

Names = Sequence[Sequence[str]]  # for each input and then the targets: what it may be called
_Splits = dict[str, list[list[str]]]  # for each split: the keys that could be each of those


def chosen_keys(keys: Sequence[str], names: Names, held_out: bool, split: str | None) -> list[str]:
    """All of one split, which is `split` if that is given."""
    splits = _splits(keys, names)
    if split is None:
        split = (_held_out_split if held_out else _training_split)(splits)
    chosen = []
    for own, found in zip(names, splits.get(_word(split), [[]] * len(names)), strict=True):
        usual = [f"{name}_{split}" if split else name for name in own]
        if not found:
            hint = "" if held_out or not _whole(splits) else _way_out("data", splits)
            raise InputError(f"The array {usual[-1]!r} is missing. Found: {listed(keys)}.{hint}")
        key = next((key for key in usual if key in found), None)
        if key is None and len(found) > 1:
            raise InputError(f"Any of {listed(found)} could be {usual[-1]!r}. Keep only one.")
        chosen.append(key or found[0])
    return chosen


def _word(text: str) -> str:
    return re.sub(_JOINT, "", text).lower()


def _splits(keys: Sequence[str], names: Names) -> _Splits:
    splits: _Splits = {}
    every = [(name, place) for place, own in enumerate(names) for name in own]
    every.sort(key=lambda pair: -len(pair[0]))  # x_mask_test is x_mask's, and not x's
    for key in keys:
        same = [(_PLAIN, place) for name, place in every if key == name]
        alike = [(x, place) for name, place in every if (x := _split_of(key, name)) is not None]
        for split, place in (same or alike)[:1]:
            splits.setdefault(split, [[] for _ in names])[place].append(key)
    return splits


def _split_of(key: str, name: str) -> str | None:
    """A usual word needs no joint, as in trainX."""
    key, name = key.lower(), name.lower()
    if key == name:
        return _PLAIN
    for rest, joint in ((key.removeprefix(name), 0), (key.removesuffix(name), -1)):
        word = _word(rest) if rest != key else ""
        if word in (*_TRAINING, *_HELD_OUT) or (word and re.match(_JOINT, rest[joint])):
            return word
    return None


def _whole(splits: _Splits) -> list[str]:
    return [split for split, found in splits.items() if all(found)]


def _way_out(option: str, splits: _Splits) -> str:
    return f" Name one split with --{option}-split: {listed(_whole(splits))}."


def _only(candidates: Sequence[str], splits: _Splits, option: str, what: str) -> str:
    if len(candidates) > 1:
        arrays = listed(splits[split][-1][0] for split in candidates)
        raise InputError(f"Any of {arrays} could be {what}.{_way_out(option, splits)}")
    return candidates[0]


def _training_split(splits: _Splits) -> str:
    """Beside x_train, a plain x may well be all the data, with the held-out samples in it."""
    named = [split for split in (*_TRAINING, _PLAIN) if split in splits]
    if whole := [split for split in named if all(splits[split])]:
        return _only(whole, splits, "data", "the training targets")
    return named[0] if named else _PLAIN


def _held_out_split(splits: _Splits) -> str:
    """Plain arrays are taken only where nothing suggests that they are the training data."""
    whole, named = _whole(splits), [split for split in _HELD_OUT if split in splits]
    if _TEST in whole:
        return _TEST
    if usual := [split for split in named if split in whole]:
        return _only(usual, splits, "eval", "the held-out targets")
    if named:
        return named[0]  # for the message that names what it lacks
    if whole not in ([], [_PLAIN]) or any(split in splits for split in _TRAINING):
        arrays = listed(key for found in splits.values() for keys in found for key in keys)
        raise InputError(
            f"None of {arrays} is named as held-out data, as x_test and y_test or x_val and y_val "
            f"are.{_way_out('eval', splits) if whole else ''}"
        )
    return _PLAIN
