"""CoNLL files as public corpora have them: their columns, comments and tags."""

import pytest

from megalm.downstream.labels import LabelOptions
from megalm.downstream.task import build_task
from megalm.errors import UserError
from tests.downstream.helpers import write_records
from tests.downstream.label_helpers import TAGS, WORDS, examples_of, lines, records_of


@pytest.mark.parametrize(
    ("name", "content", "label"),
    [
        ("a.conll", lines("{word} {tag}"), None),
        ("eng.train", lines("{word} NN I-NP {tag}", "-DOCSTART- -X- -X- O\n\n"), "ner"),
        ("a.TXT", "\ufeff" + lines("{word}\t{tag}").replace("\n", "\r\n") + "\r\n\r\n", "tag"),
        ("a.tsv", lines("{word}\tX\t{tag}", "Word\tPOS\tNER\n"), "ner"),
        ("a.iob2", lines("{n}\t{word}\t{tag}\t-\t-", "# sent_id = 1\n"), "3"),
        ("b.iob2", lines("{n}\t{word}\t{tag}\tO\tsomeone"), None),
        ("b.tsv", lines("7\t{word}\t{tag}", "Sentence\tWord\tTag\n"), "3"),
        ("a.conllu", lines("{n}\t{word}\t_\t{tag}" + "\t_" * 6, "1-2" + "\t_" * 9 + "\n"), None),
    ],
)
def test_conll_is_read_in_its_usual_forms(tmp_path, name, content, label):
    file = tmp_path / name
    file.write_bytes(content.encode())
    records = records_of(file, label)
    assert [(record.example.words, record.label) for record in records] == [
        *zip(WORDS, TAGS, strict=True)
    ]


def test_what_only_resembles_conll_is_not_taken_for_it(tmp_path):
    def texts(name, content, **options):
        (tmp_path / name).write_text(content)
        return [example.text for example in examples_of(tmp_path / name, **options)]

    groups = "smiles\tactive\nC\tyes\nN\tno\n\nO\tyes\nS\tno\n"
    assert texts("a.tsv", groups) == texts("a.txt", groups) == [*"CNOS"]
    assert texts("a.tsv", groups.replace("smiles", "molecule"), keys=("molecule",)) == [*"CNOS"]
    assert texts("a.txt", "A B O\n\nC D O\n", text_unit="line") == ["A B O", "C D O"]
    assert texts("a.txt", "anna\nlund\n\n", text_unit="line") == ["anna", "lund"]
    with pytest.raises(UserError, match="--format conll or --format text"):
        texts("a.txt", lines("{word}"))
    assert texts("a.txt", lines("{word}"), format="conll") == [*map(" ".join, WORDS)]
    file = tmp_path / "a.conll"
    file.write_text(lines("{word} NN {tag}"))
    with pytest.raises(UserError, match=r'no column "pos" among .*"2", "tags"'):
        records_of(file, "pos")


@pytest.mark.parametrize(
    ("form", "comment"),
    [
        ("{word} _ _ {tag}", "# sent_id = 7"),
        ("{word} _ _ {tag}", "# text = O"),
        ("{word} _ _ {tag}", "# id 17 domain=en"),
        ("{word} _ _ {tag}", "# id 17\tdomain=en"),
        ("{word} _ {tag}", "#sent_id = 7"),
        ("{word} {tag}", "# newdoc"),
        ("{word} {tag}", "#begin document"),
        ("{word} {tag}", "#begin document (a/b); part 000"),
        ("{word}\t{tag}", "# id 17\tdomain=en"),
        ("{word}\t{tag}", "#"),
        ("{word}\t{tag}", "\n".join(["# A long licence."] * 300)),
        ("{n}\t{word}\t{tag}\tO", "#\thttp://example.org\t[2009-10-17]\t"),
        ("{n}\t{word}\t{tag}", "1-2\tdu\t_\n0.1\tis\t_"),
    ],
    ids=lambda text: text[:30],
)
def test_a_comment_is_no_word_and_a_hash_is_no_comment(tmp_path, form, comment):
    words = [["#", "1", "Anna"], ["#lund", "and", "#", "="], ["Se", "#7", "a", "b"]] * 2
    tags = [["O", "O", "B-PER"], ["B-LOC", "O", "B-X", "O"], ["O"] * 4] * 2
    blocks = []
    for sentence in map(zip, words, tags):
        rows = [form.format(n=n, word=word, tag=tag) for n, (word, tag) in enumerate(sentence, 1)]
        blocks.append("\n".join([comment, *rows, ""]))
    file = tmp_path / "a.conll"
    file.write_text("\n".join(blocks))
    records = records_of(file)
    assert [record.example.words for record in records] == words
    assert [record.label for record in records] == tags


def test_a_hashtag_is_a_word_if_an_earlier_word_has_its_tag(tmp_path):
    file = tmp_path / "a.conll"
    file.write_text("5 CD\nboats NNS\n\n" * 100 + "Oh UH\n\n#wow UH\n")
    assert records_of(file)[-1].example.words == ["#wow"]


def test_a_hash_among_parts_of_speech_is_a_word_or_is_refused(tmp_path):
    file = tmp_path / "a.conll"
    file.write_text("# #\n5 CD\n\n# SYM\n% SYM\n\n#go HT\n# X\n")
    assert [record.example.text for record in records_of(file)] == ["# 5", "# %", "#go #"]
    file.write_text("# newdoc\n5 CD\nboats NNS\n")
    with pytest.raises(UserError, match="line 1: it could be a comment or the word #"):
        records_of(file)


def test_a_numbered_first_word_is_no_header(tmp_path):
    file = tmp_path / "a.conllu"
    rows = "1 Word word PROPN NNP _ 2 nmod:poss _ _\n2 menu menu NOUN NN _ 0 root _ _\n"
    file.write_text(rows.replace(" ", "\t"))
    (record,) = records_of(file)
    assert (record.example.words, record.label) == (["Word", "menu"], ["PROPN", "NOUN"])


@pytest.mark.parametrize("tag", ["PER-B", "B", "PER"])
def test_tags_in_the_first_column_are_known_in_any_spelling(tmp_path, tag):
    file = tmp_path / "a.conll"
    file.write_text(f"{tag} Anna\nO sees\nO him\n")
    (record,) = records_of(file)
    assert (record.example.words, record.label) == (["Anna", "sees", "him"], [tag, "O", "O"])


@pytest.mark.parametrize("content", ["Anna B-PER\nsees O\n# end\n", "# sees\nB-PER Anna\nO sees\n"])
def test_a_comment_of_two_words_among_entities_is_no_word(tmp_path, content):
    file = tmp_path / "a.conll"
    file.write_text(content)
    (record,) = records_of(file)
    assert (record.example.words, record.label) == (["Anna", "sees"], ["B-PER", "O"])


@pytest.mark.parametrize(
    "content",
    [
        "#comment here\n5 CD\nboats NNS\n",
        "5 CD\nboats NNS\n# end\n",
        "5 CD\nboats NNS\n#end document\n",
        "#lund LOC\nis O\nold O\n",
        "#TODO FIX\n5 CD\nboats NNS\n",
        "5 CD\n#TODO FIX\nboats NNS\n",
        "5 CD\nboats NNS\n# END\n",
        "5 5 CD\n#TODO FIX THIS\nboats boat NNS\n",
        "5 num\n#todo fix\nboats noun\n",
        "Anna B-PER\n#TODO FIX\nsees O\n",
    ],
)
def test_a_line_that_could_be_a_comment_or_a_word_is_refused(tmp_path, content):
    file = tmp_path / "a.conll"
    file.write_text(content)
    with pytest.raises(UserError, match="it could be a comment or the word #"):
        records_of(file)


@pytest.mark.parametrize("ids", ["bc/cctv 0 {n}", "1-{n} {n}0-{n}5 x", "{n}0 {n}5 x"])
def test_a_column_of_ids_is_not_taken_for_the_words(tmp_path, ids):
    sentence = f"{ids.format(n=1)} Anna B-PER\n{ids.format(n=2)} sees O\n\n"
    file = tmp_path / "a.conll"
    file.write_text(sentence * 10)
    with pytest.raises(UserError, match="name, and no words"):
        records_of(file)
    file.write_text("a b c word tags\n" + sentence * 10)
    assert [record.example.words for record in records_of(file)] == [["Anna", "sees"]] * 10


@pytest.mark.parametrize("separator", [" ", "\t"])
def test_a_space_of_another_kind_separates_no_columns(tmp_path, separator):
    words = ["10\u00a0000", "\u3000", "Anna", "sees"]
    tags = ["O", "O", "B-PER", "O"]
    content = "\n".join(map(separator.join, zip(words, tags, strict=True)))
    file = tmp_path / "a.conll"
    file.write_text(content)
    (record,) = records_of(file)
    assert (record.example.words, record.label) == (words, tags)


def test_conll_u_plus_names_its_columns(tmp_path):
    content = lines("{n}\t{word}\t{tag}\t*", "# global.columns = ID FORM NE PARSEME:MWE\n")
    file = tmp_path / "a.conllu"
    file.write_text(content)
    assert [record.label for record in records_of(file, "NE")] == TAGS


def test_a_conll_line_that_lacks_its_tag_is_named(tmp_path):
    file = tmp_path / "a.conll"
    file.write_text("a O\nb O\n\nc O\nd\n")
    with pytest.raises(UserError, match=r"line 5: it has 1 column\(s\), and most lines have 2"):
        records_of(file)


def test_conll_may_have_the_tags_before_the_words(tmp_path):
    file = tmp_path / "a.bio"
    file.write_text(lines("{tag}\t{word}"))
    records = records_of(file)
    assert [record.example.words for record in records] == WORDS
    assert [record.label for record in records] == TAGS


def test_a_conll_header_is_recognised_when_its_last_column_has_no_tags(tmp_path):
    content = lines("{word}\t{tag}\t_", "TOKEN\tNE-COARSE\tMISC\n# doc:date = 1900\n")
    file = tmp_path / "a.tsv"
    file.write_text(content)
    records = records_of(file, "NE-COARSE")
    assert [record.example.words for record in records] == WORDS
    assert [record.label for record in records] == TAGS
    with pytest.raises(UserError, match=r"NE-COARSE.* --label"):
        records_of(file)


@pytest.mark.parametrize(
    ("outside", "entity", "expected"),
    [
        ("0", "PER", ["O", "I-PER"]),
        ("o", "per", ["O", "I-per"]),
        ("0", "B-PER", ["O", "B-PER"]),
        ("-", "B-PER", ["O", "B-PER"]),
        ("0", "1", None),
        ("-", "Plural", None),
    ],
)
def test_other_spellings_of_the_outside_tag_are_recognised(tmp_path, outside, entity, expected):
    tags = [[entity, outside, outside]]
    file = write_records(tmp_path / "a.jsonl", tokens=[["Anna", "bor", "kvar"]], tags=tags)
    task = build_task(records_of(file), None, LabelOptions())
    assert (task.classes, task.iobes) == ([outside, entity], expected)


@pytest.mark.parametrize(
    ("header", "form", "label"),
    [
        ("word\tupos\tlemma", "{word}\t{tag}\tx", "upos"),
        ("word lemma", "{word} {tag}", None),
        ("doc n word pos coref", "bc/cctv {n} {word} {tag} -", "pos"),
        ("doc n word sense", "bc/cctv {n} {word} {tag}", "sense"),
        ("n word sense", "{n} {word} {tag}", "sense"),
        ("ID FORM LEMMA UPOS a b c d e f", "{n} {word} _ {tag}" + " _" * 6, None),
        ("n part word pos a b c d e f", "{n} 0 {word} {tag}" + " _" * 6, "pos"),
    ],
)
def test_a_header_is_recognised_without_entity_tags(tmp_path, header, form, label):
    dogs = form.format(n=1, word="Dogs", tag="NOUN")
    bark = form.format(n=2, word="bark", tag="VERB")
    file = tmp_path / "a.conll"
    file.write_text(f"{header}\n" + f"{dogs}\n{bark}\n\n" * 10)
    records = records_of(file, label)
    assert [record.example.words for record in records] == [["Dogs", "bark"]] * 10
    assert records[0].label == ["NOUN", "VERB"]


@pytest.mark.parametrize(
    "first_line", ["Words word _ NOUN", "Token token Degree=Pos ADJ", "Form B-ENTITY _ NOUN"]
)
def test_a_first_word_that_could_name_a_column_is_no_header(tmp_path, first_line):
    file = tmp_path / "a.conll"
    file.write_text(f"{first_line}\nfail fail _ VERB\n")
    assert records_of(file)[0].example.words == [first_line.split()[0], "fail"]
