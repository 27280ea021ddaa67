"""Tables read the same however they were saved, or are refused with the cause."""

import csv
import gzip
import io
import itertools

import numpy as np
import pandas as pd
import pytest

from uniformity_monitor.cli._console import BadInput
from uniformity_monitor.cli._files import read_matrix
from uniformity_monitor.cli._matrix import Request

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(20, 5))
CODES = RNG.integers(-100, 100, size=(40, 8))
LABELS = np.arange(20) * 7 % 4
FILES = [f"photo {i} 2024, été.png" for i in range(20)]
PLAIN = pd.DataFrame(Z).to_csv(index=False, header=False, lineterminator="\n")
NAMED = "e0,e1,e2,e3,e4\n" + PLAIN


@pytest.fixture
def read(tmp_path):
    def read(content, name="z.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        matrix = read_matrix(path, Request(**options))
        return matrix.source(slice(None)), " ".join(matrix.notes)

    return read


def saved(values, **options):
    file = io.StringIO()
    np.savetxt(file, values, **options)
    return file.getvalue()


def with_line(text, number, line):
    lines = text.splitlines()
    lines[number - 1] = line
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize("header", ["none", "numbers", "names"])
@pytest.mark.parametrize("marks", [",.", ";.", ";,", "\t.", "\t,", ",,", " ."])
def test_every_way_that_pandas_saves(read, header, marks):
    for index, files, label in itertools.product([False, True], [False, True], [None, 0, 5]):
        frame = pd.DataFrame(Z).add_prefix("e") if header == "names" else pd.DataFrame(Z)
        if label is not None:
            frame.insert(label, "digit", LABELS)
        if files:
            frame.insert(0, "image", FILES)
        text = frame.to_csv(index=index, header=header != "none", sep=marks[0], decimal=marks[1])
        values, notes = read(text)
        np.testing.assert_array_equal(values, Z, err_msg=text[:200])
        assert ("Left out" in notes) == (index or files or label is not None)


SAME = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cp1252 title": lambda text: ("Résumé\n" + text).encode("cp1252"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n  \n"),
    "no last line end": str.rstrip,
    "title": lambda text: "Embeddings of run 7, 2024\n\n" + text,
    "padded title": lambda text: "Embeddings,,,,\nlr,0.1,,,\n,,,,\n" + text,
    "sep line": lambda text: "sep=,\n" + text,
    "comments": lambda text: "# made today\n" + text + "# 20 rows\n",
    "spaces": lambda text: text.replace(",", " , "),
    "trailing separator": lambda text: text.replace("\n", ",\n"),
    "rows of separators": lambda text: text + ",,,,\n,,,,\n",
    "typographic minus": lambda text: text.replace("-", "−"),
    "quotes": lambda text: '"' + text.rstrip().replace(",", '","').replace("\n", '"\n"') + '"\n',
}


@pytest.mark.parametrize("change", SAME)
def test_form_does_not_change_the_values(read, change):
    for text in (PLAIN, NAMED, "0,1,2,3,4\n" + PLAIN):
        np.testing.assert_array_equal(read(SAME[change](text), "Z.CSV")[0], Z)


@pytest.mark.parametrize(
    "text",
    [
        saved(Z),
        saved(Z, fmt="%26.18e"),
        saved(Z, delimiter=",", header="a,b,c,d,e"),
        saved(np.c_[Z, LABELS], delimiter="\t"),
        saved(np.c_[np.arange(20), LABELS + 0.5, Z], header="id target a b c d e"),
        pd.DataFrame(np.c_[Z, LABELS]).to_csv(),
        pd.DataFrame(Z, index=RNG.permutation(20) * 1000).to_csv(header=False),
        pd.DataFrame(Z, index=FILES).to_csv(index_label=False, quoting=csv.QUOTE_NONNUMERIC),
        pd.DataFrame(Z, index=[*"abc#", *FILES[4:]]).to_csv(header=False, sep=" "),
        pd.DataFrame(Z, columns=range(1, 6)).to_csv(index=False),
        pd.DataFrame(Z).reset_index(names="Unnamed: 0").to_csv(),
        pd.DataFrame(Z).add_prefix("f").assign(confidence=0.5 + LABELS / 9).to_csv(),
        pd.DataFrame(Z).assign(caption='two\nlines, "quoted"', empty=None).to_csv(),
        pd.DataFrame(Z[:9]).to_csv() + "\ufeff" + pd.DataFrame(Z[9:]).to_csv(),
    ],
    ids=itertools.count(),
)
def test_other_writers(read, text):
    np.testing.assert_array_equal(read(text)[0], Z)


def test_notes_name_what_was_left_out(read):
    notes = read("Title\n" + pd.DataFrame(Z).assign(file=FILES, label=LABELS).to_csv())[1]
    for words in ("line 1.", "line 2", "column 1:", "column 7 ('file')", "column 8 ('label')"):
        assert words in notes
    assert read(PLAIN)[1] == read(NAMED)[1] == ""


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("header", [False, True])
@pytest.mark.parametrize(
    "z",
    [
        CODES,
        (CODES > 0).astype(int),
        np.zeros((40, 8)),
        np.c_[Z, np.ones(20)],
        np.tile([1.0, 0.5, 0.0, -2.0, 0.25, 3.0, 1.0], (40, 1)),
        np.c_[np.zeros(20), Z, np.zeros((20, 9))],
        np.r_[np.zeros((1, 5)), Z],
        RNG.normal(size=(4, 600)),
    ],
    ids=["quantised", "binary", "zero", "bias", "point", "dead", "zero row", "wide"],
)
def test_whole_numbers_can_be_dimensions(read, z, index, header):
    text = pd.DataFrame(z).to_csv(index=index, header=header)
    np.testing.assert_array_equal(read(text)[0], z)


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("written", ["", "NA", "nan"])
def test_missing_cells_are_nan_as_in_an_array(read, written, separator):
    z = Z.copy()
    z[0, 0] = z[3, 2] = z[-1, -1] = np.nan
    text = pd.DataFrame(z).to_csv(index=False, header=False, na_rep=written, sep=separator)
    values, notes = read(text)
    np.testing.assert_array_equal(values, z)
    assert ("3, the first on line 1" in notes) == (written != "nan")


def test_a_diverged_run_is_all_nan(read):
    z = np.full((40, 8), np.nan)
    np.testing.assert_array_equal(read(pd.DataFrame(z).to_csv())[0], z)


@pytest.mark.parametrize("label", [0, 3])
def test_a_single_class_is_kept_with_a_note(read, label):
    text = pd.DataFrame(Z).assign(label=label).to_csv(index=False, header=False)
    assert "Kept column 6" in read(text)[1]


def test_an_ambiguous_column_needs_an_option(read):
    z = np.insert(Z, 2, LABELS, axis=1)
    with pytest.raises(BadInput, match=r"ambiguous.*column 3.*--keep 3 or --drop 3"):
        read(saved(z))
    np.testing.assert_array_equal(read(saved(z), keep=["3"])[0], z)
    np.testing.assert_array_equal(read(saved(z), drop=["3"])[0], Z)
    np.testing.assert_array_equal(read(NAMED, drop=["E0", "4-5"])[0], Z[:, 1:3])
    with pytest.raises(BadInput, match=r"no column 'e9'.*'e0'"):
        read(NAMED, drop=["e9"])


def test_a_label_among_quantised_values_is_never_taken_in_silence(read):
    labels = np.arange(40) % 10
    with pytest.raises(BadInput, match=r"ambiguous.*column 9"):
        read(saved(np.c_[CODES, labels], fmt="%d"))
    assert "--drop" in read(saved(np.c_[CODES % 10, labels], fmt="%d"))[1]
    named = pd.DataFrame(CODES).assign(label=labels).to_csv(index=False)
    np.testing.assert_array_equal(read(named)[0], CODES)


@pytest.mark.parametrize("z", [np.r_[[[0, 1, 2]], CODES[:, :3]], np.r_[[[4, 9, 17, 2, 30]], Z]])
def test_an_ambiguous_first_row_needs_an_option(read, z):
    text = saved(z, fmt="%.17g", delimiter=",")
    with pytest.raises(BadInput, match=r"Line 1 .*ambiguous.*--no-header"):
        read(text)
    np.testing.assert_array_equal(read(text, header=True)[0], z[1:])
    np.testing.assert_array_equal(read(text, header=False)[0], z)


REFUSED = {
    "cut row": (NAMED[:-50], "Line 21 .*truncated"),
    "cut number": (NAMED[:-12], "truncated: line 21"),
    "cut exponent": (saved(Z)[:-5], "truncated: line 20"),
    "cut at a separator": (NAMED[: NAMED.rindex(",") + 1], "truncated: line 21"),
    "cut in quotes": (NAMED + '"0.5', "Line 22 .*quotes"),
    "short first row": (with_line(PLAIN, 1, "0.5,0.25"), "Line 1 has 2 "),
    "long row": (with_line(PLAIN, 7, "1,2,3,4,5,6"), "Line 7 has 6 "),
    "word": (with_line(NAMED, 5, "1,2,oops,4,5"), r"Line 5, column 3 \('e2'\): 'oops'"),
    "word in the first row": (with_line(PLAIN, 1, "#DIV/0!,.2,.3,.4,.5"), "Line 1, column 1"),
    "word past the sample": (PLAIN * 20 + "1,2,3_0,4,5\n", "Line 401, column 3"),
    "mixed marks": (
        with_line(PLAIN.replace(",", ";").replace(".", ","), 4, "1.234;1,5;2;3;4"),
        "'1.234' is not a number with a decimal comma",
    ),
    "commas twice": ("a,b,c\n" + "0,5,1,25,3,75\n7,5,2,25,3,5\n" * 5, "decimal marks"),
    "lists with no quotes": ("".join(f"a,{row}\n" for row in Z.tolist()), r"column 2: '\[0.12"),
    "totals": (saved(np.r_[Z, [Z.sum(0)]]), "Line 21 is a row of totals"),
    "means": (pd.DataFrame([*Z, Z.mean(0)], [*FILES, "Mean"]).to_csv(), "Line 22 is a row of"),
    "header alone": ("a,b,c\n", "no rows"),
    "numbered header alone": (",0,1,2\n", "no rows"),
    "only comments below": ("0,1,2,3,4,5\n# 7,0.5,1,2,3,4\n", "no rows"),
    "a count of rows and columns": ("20 5\n" + saved(Z), "Line 1 has 2 "),
    "one row": ("0.5,0.25\n", "two rows"),
    "blank": ("\n\n", "no table"),
    "empty": ("", "empty"),
    "compressed": (gzip.compress(PLAIN.encode()), "binary"),
    "cut inside a character": (PLAIN.encode("utf-16")[:-1], "truncated"),
    "one endless line": ("1," * 2**23, "Line 1 is past the limit"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_refusals_name_the_cause(read, fault):
    content, cause = REFUSED[fault]
    with pytest.raises(BadInput, match=cause):
        read(content)


def test_a_table_past_the_limit_is_not_read(tmp_path):
    with (tmp_path / "z.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(BadInput, match="limit is 1 GiB"):
        read_matrix(tmp_path / "z.csv", Request())


@pytest.mark.parametrize("first", [True, False])
def test_rows_of_empty_cells_are_named_and_refused_when_they_outnumber_the_samples(read, first):
    def table(count, **options):
        parts = [np.full((count, 5), np.nan), Z]
        return pd.DataFrame(np.vstack(parts if first else parts[::-1])).to_csv(
            index=False, **options
        )

    values, notes = read(table(3))
    np.testing.assert_array_equal(values, Z)
    assert "every cell empty" in notes
    with pytest.raises(BadInput, match=r"150 rows of empty cells.*na_rep"):
        read(table(150))
    assert np.isnan(read(table(150, na_rep="nan"))[0]).all(1).sum() == 150


def test_columns_that_are_numbered_apart_are_not_merged_in_silence(read):
    def table(stem, count):
        other = pd.DataFrame(30 * Z[:, :count]).add_prefix(stem)
        return pd.DataFrame(Z).add_prefix("e").join(other).to_csv(index=False)

    values, notes = read(table("umap_", 2))
    np.testing.assert_array_equal(values, Z)
    assert "umap_0" in notes
    with pytest.raises(BadInput, match=r"ambiguous.*such as 6-10"):
        read(table("p", 5))
    np.testing.assert_array_equal(read(table("p", 5), drop=["6-10"])[0], Z)
    assert read(table("p", 5), keep=["6-10"])[0].shape == (20, 10)


@pytest.mark.parametrize("marks", [",.", ";,", "\t."])
@pytest.mark.parametrize("other", ["[0.5, 1, 2, 3]", "(224, 224)", None])
def test_a_short_list_or_an_empty_column_is_not_the_embedding(read, marks, other):
    frame = pd.DataFrame(Z).add_prefix("e").assign(features=other)
    np.testing.assert_array_equal(read(frame.to_csv(sep=marks[0], decimal=marks[1]))[0], Z)


def test_a_damaged_cell_does_not_turn_decimal_commas_into_separators(read):
    text = pd.DataFrame(Z[:, :2], columns=["x", "y"]).to_csv(sep=";", decimal=",", index=False)
    with pytest.raises(BadInput, match="Line 21, column 2"):
        read(with_line(text, 21, "0,5;x0,25"))


@pytest.mark.parametrize("header", [False, True, ["z"]])
def test_the_first_vector_is_never_taken_for_a_header(read, header):
    text = pd.Series(Z.tolist()).to_csv(header=header)
    np.testing.assert_array_equal(read(text)[0], Z)
    line = 2 if header else 1
    with pytest.raises(BadInput, match=f"Line {line}, .*cannot be read as one vector"):
        read(with_line(text, line, '0,"[0.5, 0.x25, 1, 2, 3]"'))


def test_a_first_row_with_no_vector_is_a_sample(read):
    values, _ = read(pd.Series([None, *Z.tolist()]).to_csv(header=False))
    np.testing.assert_array_equal(values, np.r_[np.full((1, 5), np.nan), Z])
