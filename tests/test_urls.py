"""A URL's credentials and query are replaced by ***, and nothing else is."""

import random

import pytest

import megalm
from megalm.urls import is_redacted, tree_without_secrets, without_secrets


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("https://host/a.jsonl?sig=x%2F&se=1", "https://host/a.jsonl?***"),
        ("HTTP://host:80/a?token", "HTTP://host:80/a?***"),
        ("https://token@host/a", "https://***@host/a"),
        ("ftp://me:p@ss@host/a", "ftp://***@host/a"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://***@bucket/a"),
        ("s3://KEY:12/x@bucket/a", "s3://***@bucket/a"),
        ("ftp://me@corp.com:pw@host/a", "ftp://***@host/a"),
        ("hf://token@datasets/me/set", "hf://***@datasets/me/set"),
        ("no http://h/my file?sig=x here", "no http://h/my file?*** here"),
        ("no http://h/a?a=b c&sig=x here", "no http://h/a?*** here"),
        ("sftp://me@host.example:22/a", "sftp://***@host.example:22/a"),
        ("https://me:p@s/s@host/a", "https://***@host/a"),
        ("https://me:12/ss@host/a", "https://***@host/a"),
        ("https://m.e:12/ss@host/a", "https://***@host/a"),
        ("https://to/ken@host/a", "https://***@host/a"),
        ("https://me:p?s@host/a?k=v", "https://***"),
        ("https://a.example:80/a?to=me@b.example&sig=x", "https://a.example:80/a?***"),
        ("https://tok.en/s@127.0.0.1/a", "https://***@127.0.0.1/a"),
        ("https://first.last:12/s/@a.example/a", "https://***@a.example/a"),
        ("https://a.example/by/https://me:s@h/a", "https://a.example/by/https://***@h/a"),
        ("s3://bucket/part-?/a?sig=x", "s3://bucket/part-?/a?***"),
        ("file://me:p/w@host/a", "file://***@host/a"),
        ("zip://x@1.txt::ftp://me:p/w@host/a.zip", "zip://x@1.txt::ftp://***@host/a.zip"),
        ("az://box/a?sv=1&sig=x", "az://box/a?***"),
        ("zip://*.txt::https://me:pw@host/a.zip?k=v", "zip://*.txt::https://***@host/a.zip?***"),
        ("failed (url='http://h/a?k=v'), sorry?", "failed (url='http://h/a?***'), sorry?"),
        ("['http://h/a?k=v', 'http://h/b?k=w']", "['http://h/a?***', 'http://h/b?***']"),
    ],
)
def test_credentials_and_queries_in_a_text_are_redacted(text, redacted):
    assert without_secrets(text) == redacted
    assert without_secrets(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "https://a.example/set@v1/a",
        "s3://bucket/a@b",
        "http://127.0.0.1:80/en/set@v1/a",
        "https://$U:$P@host/set@v1/a",
        "https://$USER:$PASS@host/a?sig=${SIG}&$REST",
        "s3://bucket/part-?.jsonl",
        "hf://datasets/me/set@main/a.jsonl",
        "http://host.example:8080/people/@me",
        "file:///tmp/t/x@1.jsonl",
        "file:///tmp/12:00/x@1.jsonl",
        "file://~/x@1.jsonl",
        "file://x@1.jsonl",
        "tar://x@1.jsonl::file:///tmp/set@2.tar",
        "abfs://box@account.example/a",
    ],
)
def test_a_url_without_secrets_is_unchanged(text):
    assert without_secrets(text) == text


@pytest.mark.parametrize(
    ("url", "redacted"),
    [
        ("http://h/my file?x", "http://h/my file?***"),
        ("http://h/a?k=v w", "http://h/a?***"),
        ("http://me:p w@h/a", "http://***@h/a"),
        ("1 s3://b/a 1 https://me:s@h/b", "1 s3://b/a 1 https://***@h/b"),
    ],
)
def test_a_url_with_spaces_is_redacted_whole_in_a_setting_or_an_error(url, redacted):
    assert tree_without_secrets({"blend": [url]}) == {"blend": [redacted]}
    assert str(megalm.UserError(f"{url} is missing.")) == f"{redacted} is missing."


@pytest.mark.parametrize("seed", range(5))
def test_no_character_of_a_random_password_is_left(seed):
    """Only the password and the query hold the characters Z, 1 and 2."""
    rng = random.Random(seed)
    for _ in range(300):
        scheme = rng.choice(["https", "s3", "sftp", "az"])
        user = rng.choice(["me", "m.e", "m@e.se"])
        password = "".join(rng.choices(["12", "Z", *"@/:?#&=. '%"], k=rng.randrange(6)))
        query = rng.choice(["", "?k=Z"])
        url = f"{scheme}://{user}:{password}@host.example/a{query}"
        redacted = tree_without_secrets(url)
        assert set(redacted).isdisjoint("Z12"), url
        assert is_redacted(redacted)
