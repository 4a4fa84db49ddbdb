"""Finds labels that collide, from where matplotlib really drew them."""

from itertools import combinations

from matplotlib.text import Text


def labels(picture):
    """Every piece of text in the picture, with its box in image pixels."""
    figure, unused = picture.figure, set()
    for ax in figure.axes:
        for axis in (ax.xaxis, ax.yaxis):
            low, high = sorted(axis.get_view_interval())
            for tick in axis.get_major_ticks() + axis.get_minor_ticks():
                if not (ax.axison and low <= tick.get_loc() <= high):
                    unused |= {tick.label1, tick.label2}
    texts = [
        text for text in figure.findobj(Text) if text.get_visible() and text.get_text() and text not in unused
    ]
    return [(text.get_text(), text.get_window_extent()) for text in texts]


def texts(picture):
    return [text for text, _ in labels(picture)]


def overlapping_labels(picture):
    """Pairs of labels that overlap, and labels that run off the picture."""
    found, page = labels(picture), picture.figure.bbox.padded(1)
    off_page = [(text, "the edge") for text, box in found if page.count_contains(box.corners()) < 4]
    return off_page + [
        (a, b) for (a, one), (b, other) in combinations(found, 2) if one.padded(-1).overlaps(other)
    ]
