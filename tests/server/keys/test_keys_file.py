"""The flags that give a server its keys, and the file of --api-keys."""

import os

import pytest

from impasto.errors import RequestError
from impasto.server.keys import Caller, Keys
from impasto.server.options import ServeOptions

SECRET = "sk-hush"


@pytest.fixture
def load(tmp_path):
    def load(text, **flags):
        (tmp_path / "keys.yaml").write_text(text)
        return Keys(ServeOptions.parse({"api_keys": tmp_path / "keys.yaml"} | flags))

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(tmp_path, encoding):
    (path := tmp_path / "keys.yaml").write_text("keys:\n  café: one\n", encoding, newline="\r\n")
    assert Keys(ServeOptions.parse({"api_keys": path})).find(b"one") == Caller("café")


def test_a_key_is_given_in_place_or_by_a_variable_that_workers_do_not_inherit(load, monkeypatch):
    monkeypatch.setenv("OPS_KEY", "three")
    keys = load("keys: {design: one, web-app: {key: two, weight: 2.5}, ops: {key_env: OPS_KEY, admin: true}}")
    keys.reload()
    found = [keys.find(key) for key in (b"one", b"two", b"three", b"four", b"")]
    assert found == [Caller("design"), Caller("web-app", weight=2.5), Caller("ops", is_admin=True), None, None]
    assert "OPS_KEY" not in os.environ and keys.anonymous is None


@pytest.mark.parametrize(
    ("flags", "holder", "anonymous"),
    [
        ({}, None, Caller(is_admin=True)),
        ({"api_key": "one"}, Caller(is_admin=True), None),
        ({"api_key": "one", "admin_key": "two"}, Caller(), None),
        ({"admin_key": "one"}, Caller("admin", is_admin=True), Caller()),
    ],
)
def test_the_unnamed_caller_is_an_admin_until_there_is_an_admin_key(flags, holder, anonymous):
    keys = Keys(ServeOptions.parse(flags))
    assert (keys.find(b"one"), keys.anonymous) == (holder, anonymous)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("", "should have only keys:"),
        ("keys: {}", "should have only keys:"),
        ("design: SECRET", "should have only keys:"),
        ("keys: [SECRET]", "should have only keys:"),
        ("keys:\n  design:SECRET", "should have only keys:"),
        ("keys:\n  ops: one\n  design: SECRET: x", "is not valid YAML at line 3"),
        ("keys:\n\tdesign: SECRET", "at line 2; look for a tab"),
        ("keys:\n  design: *SECRET", "is not valid YAML at line 2"),
        ("keys:\n  design: !SECRET", "is not valid YAML at line 2"),
        ("keys:\n  design: SECRET\n  design: two", "repeats a name in the map at line 2"),
        ("keys: {design:SECRET}", "the name of entry 1"),
        ("keys: {ops: one, '': SECRET}", "the name of entry 2"),
        ("keys: {(unknown): SECRET}", "the name of entry 1"),
        ("keys: {design: SECRET, ops: SECRET}", "design and ops have the same key"),
        ("keys: {design: old}", "--api-key and design have the same key"),
        ("keys: {admin: SECRET}", "admin: is the name of --admin-key"),
        ("keys: {design: ''}", "design: should be one or more ASCII characters"),
        ("keys: {design: SECRET two}", "design: should be one or more ASCII characters"),
        ("keys: {design: }", "design: should be text"),
        ("keys:\n  design: ${DESIGN_KEY}", "design: looks like a variable"),
        ("keys:\n  design: ${SECRET:-one}", "design: looks like a variable"),
        ("keys: {ops: {key: $OPS_KEY, admin: true}}", "ops: looks like a variable"),
        ("keys:\n  design: one\n  webhook_secret: SECRET", "webhook_secret is a field, and not a key's name"),
        ("keys:\n  design:\n  key_env: SECRET", "key_env is a field"),
        ("keys:\n  ops: SECRET\n  admin: true", "admin is a field"),
        ("keys: {design: [SECRET]}", "design: should be text"),
        ("keys: {design: {key:SECRET}}", "design: has an unknown field"),
        ("keys: {design: {admin: true}}", "design: should have either key or key_env"),
        ("keys: {design: {key_env: SECRET}}", "design: the variable that key_env names is not set"),
        ("keys: {design: {key: one, admin: SECRET}}", "design: admin should be true or false"),
        ("keys: {design: {key: one, weight: 0}}", "design: weight should be a number from 0.01 to 100"),
        ("keys: {design: {key: one, weight: .nan}}", "design: weight should be a number"),
    ],
)
def test_a_fault_is_named_and_no_key_is_quoted(load, text, fault):
    with pytest.raises(RequestError) as raised:
        load(text.replace("SECRET", SECRET), api_key="old", admin_key="root")
    assert raised.value.field == "api_keys" and fault in str(raised.value) and SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("flags", "config", "fault"),
    [
        (["--api-keys", SECRET], "{}", "--api-keys: cannot read the file"),
        ([], f"api-keys: {{design: {SECRET}}}", "--api-keys: should be the path of a file"),
        ([], f"admin-key: [{SECRET}]", "--admin-key: should be text"),
        ([], f"port: 1\nadmin-key: {SECRET}: x", "is not valid YAML"),
        (["--api-key", SECRET, "--admin-api-key", SECRET], "{}", "--admin-key: --api-key and admin have the same key"),
        (["--admin-key", SECRET, "--allowed-origins", "*"], "{}", "set --api-key too"),
    ],
)
def test_the_command_refuses_bad_keys_without_showing_them(cli, tmp_path, flags, config, fault):
    (tmp_path / "flags.yaml").write_text(config)
    run = cli("serve", "demo", "--config", "flags.yaml", "--port", 0, "--state-dir", "state", *flags)
    assert run.status == 2 and fault in run.err and SECRET not in run.err
