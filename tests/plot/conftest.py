import io
from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def rendered():
    """A function that draws the axes' figure as SVG, and gives the texts that were not typeset."""

    def texts(ax):
        file = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            ax.figure.savefig(file, format="svg")
        return [element.text for element in ElementTree.XML(file.getvalue()).iterfind(".//{*}text")]

    return texts
