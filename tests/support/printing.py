"""Print a report to A4 in real Chromium, and read the PDF back."""

from contextlib import contextmanager

from browsers import chromium
from conftest import needs

MARGIN_PT = 20  # no printer reaches the edge of the paper
TEXTS = "elements => elements.map(element => element.textContent)"
# Tiny marks at both ends of each picture with its caption show whether the two were printed on one page.
MARK_ENDS = """blocks => blocks.map((block, number) => {
    for (const [place, text] of [["afterbegin", `[[${number}`], ["beforeend", `${number}]]`]])
        block.insertAdjacentHTML(place, `<div style="font-size: 2px; line-height: 2px">mark${text}mark</div>`);
    return number;
})"""


@contextmanager
def opened(path):
    """The page, in a browser that may load nothing else."""
    with chromium() as browser:
        page = browser.new_page(offline=True)
        page.set_content(path.read_text())
        yield page


def letters(text):
    """Line breaks may fall anywhere, and the PDF's reader changes the hyphens before them."""
    return "".join(character for character in text if character.isalnum() or character in ".[]")


def sheets_of(pdf):
    """The text inside the margins of each sheet of paper."""
    for sheet in needs("pypdfium2").PdfDocument(pdf):
        width, height = sheet.get_size()
        yield letters(sheet.get_textpage().get_text_bounded(MARGIN_PT, 0, width - MARGIN_PT, height))


def assert_prints_whole(path):
    """Every heading, cell and caption is on the paper, and no picture is parted from its caption. Returns the text."""
    with opened(path) as page:
        texts = page.eval_on_selector_all("h1, h2, h3, summary, p, th, td, figcaption", TEXTS)
        pictures = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
        blocks = page.eval_on_selector_all("figure, .together", MARK_ENDS)
        sheets = list(sheets_of(page.pdf(format="A4")))
    printed = "".join(sheets)
    assert texts and all(pictures)
    assert [text for text in texts if letters(text) not in printed and not is_split(text, sheets)] == []
    parted = [n for n in blocks if not any(f"mark[[{n}mark" in each and f"mark{n}]]mark" in each for each in sheets)]
    assert parted == []
    return printed


def is_split(text, sheets):
    """A paragraph may run over to the next sheet, and a cell's lines may be read in turns with its neighbours'."""
    return all(any(letters(word) in sheet for sheet in sheets) for word in text.split())
