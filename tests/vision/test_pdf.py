"""PDFs as programs write them: how large their pages are drawn, and what is on them."""

import io
import random
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from mmserve_vision.decode import decode
from mmserve_vision.formats import BadImage
from mmserve_vision.paging import Drawing, read_spans, select
from mmserve_vision.pdf import Pdf
from tests.vision.pdfs import LETTER, Page, box, locked, numbered, pdf, picture, stream, text

LIMIT = 10**7
RED, WHITE = (255, 0, 0), (255, 255, 255)
FORM = "/AcroForm<</Fields[3 0 R]/DA(/F1 12 Tf 0 g){}>>"
WIDGET = "<</Type/Annot/Subtype/Widget/T(a)/Rect[72 690 400 730]{}>>"


def drawn(data, page=0, size=LETTER, **options):
    return decode(data, LIMIT, page, drawing=Drawing(size, **options))


def ink(image):
    return int((np.asarray(image.convert("L")) < 128).sum())


def noise(seed, size=(300, 400)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def scan(image_object, more=""):
    page = Page(f"q 612 0 0 792 0 0 cm /I Do Q\n{more}", resources="/XObject<</I 3 0 R>>")
    return pdf(page, objects=[image_object])


def form(field, *objects, settings=""):
    page, catalog = (
        Page(entries="/Annots[3 0 R]"),
        "" if settings is None else FORM.format(settings),
    )
    return pdf(page, objects=[WIDGET.format(field), *objects], catalog=catalog)


APPEARANCE = stream(box(0, 0, 328, 40), "/Subtype/Form/BBox[0 0 328 40]")
FORMS = {
    "with its appearance": form("/FT/Tx/V(x)/AP<</N 4 0 R>>", APPEARANCE),
    "merged, without its form": form("/FT/Tx/V(x)/AP<</N 4 0 R>>", APPEARANCE, settings=None),
    "filled by a script": form("/FT/Tx/V(Total 1,234.50)", settings="/NeedAppearances true"),
    "with only a value": form("/FT/Tx/V(Total 1,234.50)"),
    "ticked": form("/FT/Btn/V/Yes/AS/Yes/AP<</N<</Yes 4 0 R>>>>", APPEARANCE),
}


@pytest.mark.parametrize(
    ("turn", "corner"), [(0, (5, 95)), (90, (5, 5)), (180, (95, 5)), (270, (95, 95))]
)
def test_a_page_is_cropped_and_turned_as_a_viewer_shows_it(turn, corner):
    entries = f"/CropBox[100 100 244 388]/Rotate {turn}"
    data = pdf(Page(box(100, 100, 40, 40, (1, 0, 0)), entries=entries))
    with Pdf(data) as document:
        assert document.inches(0) == ((4, 2) if turn % 180 else (2, 4))
    image = drawn(data, size=(100, 100))
    assert (image.mode, image.getpixel(corner), image.getpixel((50, 50))) == ("RGB", RED, WHITE)


@pytest.mark.parametrize("name", FORMS)
def test_a_filled_field_is_drawn(name):
    assert ink(drawn(FORMS[name])) > 50


@pytest.mark.parametrize("field", ["/AS/Off", "/AS/Yes/F 2"], ids=["not ticked", "hidden"])
def test_a_field_that_a_viewer_leaves_blank_is_blank(field):
    assert not ink(drawn(form(f"/FT/Btn{field}/AP<</N<</Yes 4 0 R>>>>", APPEARANCE)))


def test_no_script_runs():
    script = "<</S/JavaScript/JS(this.getField('a').value = 'Paid'; event.value = 'Paid';)>>"
    field = WIDGET.format(f"/FT/Tx/V()/AA<</F {script}/C {script}>>")
    catalog = FORM.format("/NeedAppearances true/CO[3 0 R]") + f"/OpenAction {script}"
    page = Page(entries=f"/Annots[3 0 R]/AA<</O {script}>>")
    assert not ink(drawn(pdf(page, objects=[field], catalog=catalog)))
    assert "V8" not in pypdfium2.PDFIUM_INFO.flags


def test_a_scan_is_not_enlarged_unless_that_is_asked_for():
    image = noise(0, (306, 396))
    for hidden_words in ("", "3 Tr " + text("read by OCR")):
        data = scan(picture(image), hidden_words)
        assert drawn(data, enlarges_scans=False).tobytes() == image.tobytes()
    assert drawn(data).size == LETTER
    assert drawn(scan(picture(image), text("stamped")), enlarges_scans=False).size == LETTER


@pytest.mark.parametrize("mode", ["1", "L", "RGB", "CMYK"])
def test_a_scanner_s_file_is_drawn(mode):
    image = Image.new("RGB", (200, 100), "white")
    image.paste("black", (0, 0, 50, 100))
    image.convert(mode).save(file := io.BytesIO(), "PDF")
    assert ink(drawn(file.getvalue(), size=image.size)) == 50 * 100


def test_damage_that_a_viewer_overlooks_is_overlooked():
    data, expected = numbered(1), drawn(numbered(1))
    assert ink(expected)
    assert drawn(b"From: scanner\r\n\r\n" + data + b"\0" * 100) == expected
    assert drawn(data.replace(b"startxref\n", b"startxref\n1")) == expected


def test_a_file_that_is_cut_short_is_refused_or_whole():
    data = numbered(3)
    for length in range(8, len(data), 7):
        try:
            assert drawn(data[:length], 2) == drawn(data, 2)
        except BadImage as error:
            assert "truncated" in str(error)


def test_a_file_that_only_forbids_copying_is_drawn():
    assert ink(drawn(locked(text("Total"), password=b""))) == ink(drawn(pdf(text("Total")))) > 0


def image_of(size, data):
    kind = "/Subtype/Image/ColorSpace/DeviceGray/BitsPerComponent 8/Filter/DCTDecode"
    return stream(data, "{}/Width {}/Height {}".format(kind, *size))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (locked(text("Total"), password=b"secret"), "encrypted, and needs a password"),
        (pdf(), "no pages"),
        (pdf("", catalog="/NeedsRendering true/AcroForm<</Fields[]/XFA[]>>"), "XFA"),
        (pdf(text("Open this in Acrobat"), catalog="/Collection<</View/D>>"), "portfolio"),
        (scan(image_of((30000, 30000), "")), "30000x30000"),
        (scan(image_of((300, 300), "no JPEG")), "scan on the page is damaged"),
    ],
    ids=["encrypted", "empty", "XFA", "portfolio", "huge picture", "broken picture"],
)
def test_what_cannot_be_drawn_is_refused(data, cause):
    with pytest.raises(BadImage, match=cause):
        drawn(data)


def test_text_is_never_left_out_for_want_of_a_font():
    system = "/CIDSystemInfo<</Registry(Adobe)/Ordering(GB1)/Supplement 2>>"
    descriptor = "/FontDescriptor<</FontName/STSong-Light/Flags 6>>"
    inner = f"<</Type/Font/Subtype/CIDFontType0/BaseFont/STSong-Light{system}{descriptor}>>"
    font = f"<</Type/Font/Subtype/Type0/Encoding/UniGB-UCS2-H/DescendantFonts[{inner}]>>"

    def invoice(mode):
        content = f"BT {mode} Tr /C 40 Tf 72 700 Td <53D17968> Tj ET"
        return pdf(Page(content, resources="4 0 R"), objects=[font, "<</Font<</C 3 0 R>>>>"])

    try:
        assert ink(drawn(invoice(0))) > 200  # on a machine with a Chinese font
    except BadImage as error:
        assert "embed its fonts" in str(error)
    assert not ink(drawn(invoice(3)))


def lettered(glyph, kind="Type1", run=r" \310 "):
    """One letter, by default between two spaces, in a font that is not embedded."""
    font = f"/Subtype/{kind}/BaseFont/Arial/Encoding<</Differences[200/{glyph}]>>"
    page = Page(f"BT /H 40 Tf 72 700 Td ({run}) Tj ET", resources="3 0 R")
    return pdf(page, objects=[f"<</Font<</H<</Type/Font{font}>>>>>>"])


@pytest.mark.parametrize(
    "glyph", ["ccaron", "gbreve", "Aogonek", "afii10018", "lambda", "lessequal"]
)
@pytest.mark.parametrize("run", [r" \310 ", r"\310"], ids=["among others", "alone"])
def test_european_letters_are_drawn_in_a_stand_in(glyph, run):
    plain = drawn(numbered(1))
    if any(Path("/usr/share/fonts").rglob("LiberationSans*")):
        assert ink(drawn(lettered(glyph, run=run))) > 100
    else:
        with pytest.raises(BadImage, match="install the Liberation fonts"):
            drawn(lettered(glyph, run=run))
    assert drawn(numbered(1)) == plain


@pytest.mark.parametrize(
    "data",
    [
        lettered("uni0E01"),
        lettered("uni0E01", run=r"\310"),
        lettered("uni20B9"),
        lettered("ccaron", "TrueType"),
    ],
)
def test_a_stand_in_never_draws_a_box_or_another_letter(data):
    with pytest.raises(BadImage, match="embed its fonts"):
        drawn(data)


def test_a_space_that_stands_alone_is_no_missing_letter():
    assert drawn(pdf(text("Total") + text(" ", y=600))) == drawn(pdf(text("Total")))


def test_an_archive_of_pdfs_is_not_taken_for_one_of_them():
    zipped, tarred = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(zipped, "w") as zip, tarfile.open(fileobj=tarred, mode="w") as tar:
        for pages in (1, 2):
            zip.writestr(entry := f"{pages}.pdf", data := numbered(pages))
            (member := tarfile.TarInfo(entry)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    for archive in (zipped, tarred):
        with pytest.raises(BadImage, match="not an image in a supported format"):
            drawn(archive.getvalue())


def test_greek_and_ligatures_in_the_standard_fonts_are_drawn():
    fonts = "<</Font<</S<</Type/Font/Subtype/Type1/BaseFont/Symbol>>"
    fonts += "/H<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for shown in ("/S 40 Tf (abW)", r"/H 40 Tf (\256\257\303\317)"):
        page = Page(f"BT 72 700 Td {shown} Tj ET", resources="3 0 R")
        assert ink(drawn(pdf(page, objects=[fonts]))) > 100


def test_a_font_that_is_made_of_drawings_is_drawn():
    """TeX and browsers write such Type 3 fonts."""
    font = "/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/CharProcs<</uni53D1 5 0 R>>"
    font += (
        "/Encoding<</Differences[97/uni53D1]>>/FirstChar 97/LastChar 97/Widths[1]/ToUnicode 6 0 R"
    )
    meaning = stream("1 beginbfchar <61> <53D1> endbfchar")
    objects = [
        "<</Font<</T 4 0 R>>>>",
        f"<</Type/Font{font}>>",
        stream("1 0 d0 0 0 1 1 re f"),
        meaning,
    ]
    assert ink(drawn(pdf(Page("BT /T 10 Tf 9 9 Td (a) Tj ET", resources="3 0 R"), objects=objects)))


def layered():
    content = "/OC /L BDC " + box(0, 0, 300, 300) + "EMC " + text("Shown")
    layers = "/OCProperties<</OCGs[3 0 R]/D<</OFF[3 0 R]>>>>"
    page = Page(content, resources="/Properties<</L 3 0 R>>")
    return pdf(page, text("Other"), objects=["<</Type/OCG/Name(Draft)>>"], catalog=layers)


@pytest.mark.parametrize(
    "data",
    [numbered(20), layered(), locked(text("Total"), b""), *FORMS.values()],
    ids=["text", "hidden layer", "restricted", *FORMS],
)
def test_a_page_that_is_cut_out_is_drawn_the_same(data):
    with Pdf(data) as document:
        for number in range(len(document)):
            with Pdf(copy := document.extract(number)) as alone:
                assert len(alone) == 1
            assert drawn(copy) == drawn(data, number)


def test_a_page_that_is_cut_out_leaves_the_other_pages_pictures_behind():
    names = "".join(f"/I{number} {number + 4} 0 R" for number in range(8))
    pages = [Page(f"612 0 0 792 0 0 cm /I{number} Do", resources="3 0 R") for number in range(8)]
    pictures = [picture(noise(seed)) for seed in range(8)]
    data = pdf(*pages, objects=[f"<</XObject<<{names}>>>>", *pictures])
    with Pdf(data) as document, Pdf(data) as again:
        for number in range(8):
            copy = document.extract(number)
            assert len(copy) < len(data) / 6 and drawn(copy) == drawn(data, number)
        assert again.extract(7) == copy


@pytest.mark.parametrize(
    ("written", "numbers"),
    [("2", [1]), ("4-, 1", [3, 4, 0]), ("1-2,2", [0, 1, 1]), ("4-900", [3, 4])],
)
def test_pages_are_chosen_as_in_a_print_dialog(written, numbers):
    assert [number for span in select(read_spans(written), 5) for number in span] == numbers


@pytest.mark.parametrize("written", ["", "0", "-2", "3-1", "1;2", "1,", "٢"])
def test_other_ways_to_write_pages_are_refused(written):
    with pytest.raises(ValueError, match=r"counted from 1|backwards"):
        read_spans(written)


def test_a_text_layer_is_spelt_as_a_model_would_write_it():
    lines = "It's an exam-", "ple  of", "\xaatext\xba."  # curly quotes, in the font's encoding
    content = "".join(text(line, y=700 - 16 * at) for at, line in enumerate(lines))
    with Pdf(pdf(content, box(0, 0, 9, 9))) as document:
        layers = [document.render(page, Drawing((60, 80))).info["text"] for page in (0, 1)]
    assert layers == ['It\'s an example of "text".', ""]
