"""The reader of request rows, on files as people and spreadsheets save them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from impasto.errors import RequestError
from impasto.request import MEDIA_FIELDS
from impasto.request_rows import Row, read_rows, row_error

FOX = {"prompt": "a fox, café", "guidance_scale": 3.5, "width": 1024}
OWL = {"prompt": "an owl", "width": 512}


@pytest.fixture
def read(tmp_path):
    def read(text, name="rows.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return list(read_rows(tmp_path / name))

    return read


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ('prompt,guidance_scale,width\n"a fox, café",3.5,1024\nan owl,,512', (2, 3)),
        ('prompt, guidance_scale, width\n"a fox, café", "3,5", 1024\nan owl , , 512.0\n', (2, 3)),
        ("Prompt;Guidance Scale ;WIDTH\r\na fox, café;3,5;1024\r\nan owl;;512\r\n;;\r\n", (2, 3)),
        ("--prompt\t--guidance-scale\t--width\ra fox, café\t3,5\t1024\r\ran owl\t\t512\r", (2, 4)),
        ('"width";"prompt";"guidance\nscale"\n"1024";"a fox, café";"3.5"\n512;an owl\n', (2, 3)),
        ("Seed, 2nd try;;;;\n;;;;\n;prompt;guidance_scale;width;\n;a fox, café;3,5;1024;\n;an owl;;512;\n", (4, 5)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_tables_as_people_save_them(read, text, numbers, encoding):
    rows = read(text, encoding=encoding)
    assert rows == [Row(numbers[0], FOX), Row(numbers[1], OWL)]
    assert type(rows[1].values["width"]) is int


def test_json_lines(read):
    lines = [json.dumps(FOX, ensure_ascii=False), "", '{"Prompt": "an owl", "--width": 512, "seed": null}', "{}"]
    assert read("\r\n".join(lines), "rows.JSONL", "utf-8-sig") == [Row(1, FOX), Row(3, OWL)]
    assert read('{"negative_prompt": " "}', "rows.jsonl") == [Row(1, {"negative_prompt": " "})]


def test_a_single_column_keeps_its_commas_and_semicolons(read):
    rows = read('prompt\na fox, red; small\n"an owl,\nat night"\n["1,5"]\n')
    assert [(row.number, row.values["prompt"]) for row in rows] == [
        (2, "a fox, red; small"),
        (3, "an owl,\nat night"),
        (4, '["1,5"]'),
    ]


@pytest.mark.parametrize(
    ("field", "cell", "value"),
    [
        ("fps", "23,976", 23.976),
        ("audio_length", "1,2500", 1.25),
        ("seed", "0", 0),
        ("seed", "9223372036854775807", 2**63 - 1),
        ("use_tiny_decoder", "FALSE", False),
        ("use_tiny_decoder", "FALSCH", False),
        ("use_tiny_decoder", "Vrai", True),
        ("width", "1\u202f024", 1024),
        ("seed", "12.345.678", 12345678),
        ("negative_prompt", "1,5", "1,5"),
        ("negative_prompt", "#nofilter!", "#nofilter!"),
        ("lora_scale", "0,8, 0.5", [0.8, 0.5]),
        ("lora_scale", '"0,8; 0,5"', [0.8, 0.5]),
        ("lora_scale", "0,8 1.125 -1", [0.8, 1.125, -1]),
        ("lora_scale", "0,8", [0.8]),
        ("lora_scale", "[1,0.5]", [1, 0.5]),
        ("lora_path", "[]", []),
        ("video_path", '["/a.png", "/b.png"]', ["/a.png", "/b.png"]),
        ("video_path", '{"frames": "/a b.mp4", "index": 1}', {"frames": "/a b.mp4", "index": 1}),
        (
            "lora_path",
            r"""org/ink 'old ink' "new ink" C:\loras\#1""",
            ["org/ink", "old ink", "new ink", r"C:\loras\#1"],
        ),
        ("lora_nickname", '["old ink", "oil"]', ["old ink", "oil"]),
        ("diffusers_kwargs", '{"eta": 0.5, "sigmas": [1,0]}', {"eta": 0.5, "sigmas": [1, 0]}),
    ],
)
def test_cells_hold_what_the_flags_take(read, field, cell, value):
    assert read(f"prompt;{field}\na fox;{cell}\n") == [Row(2, {"prompt": "a fox", field: value})]


@pytest.mark.parametrize(
    ("cell", "names"),
    [
        *((f'"a b.png{mark}c.png"', ["a b.png", "c.png"]) for mark in (",", ", ", "; ", "\n")),
        ("'a b.png' c.png", ["a b.png", "c.png"]),
        ("c.png missing.png", ["c.png", "missing.png"]),
        ("my missing photo.png", ["my missing photo.png"]),  # so that its error has the whole name
    ],
)
def test_a_list_of_files_as_people_write_it(read, tmp_path, cell, names):
    (tmp_path / "a b.png").touch()
    (tmp_path / "c.png").touch()
    (row,) = read(f"prompt;control_image_path\na fox;{cell}\n")
    assert row.values["control_image_path"] == [str(tmp_path / name) for name in names]


def test_paths_start_from_the_file(tmp_path, monkeypatch):
    folder = tmp_path / "job"
    folder.mkdir()
    (folder / "Ann's photo.png").touch()
    (folder / "ink.safetensors").touch()
    (folder / "rows.csv").write_text(
        "image_path;mask_path;lora_path;prompt_path;cache_plan;diffusers_kwargs\n"
        "Ann's photo.png;a mask.png;ink.safetensors org/oil;p.txt;plan.json\n"
        'in/a.png /b.png ~/c.png;;;;;{"last_image": "z.png", "mode": "z.png"}\n'
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/ann")
    first, second = read_rows(Path("job/rows.csv"))
    assert first.values == {
        "image_path": [f"{folder}/Ann's photo.png"],
        "mask_path": f"{folder}/a mask.png",
        "lora_path": [f"{folder}/ink.safetensors", "org/oil"],
        "prompt_path": folder / "p.txt",
        "cache_plan": f"{folder}/plan.json",
    }
    assert second.values == {
        "image_path": [f"{folder}/in/a.png", "/b.png", "/home/ann/c.png"],
        "diffusers_kwargs": {"last_image": f"{folder}/z.png", "mode": "z.png"},
    }


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        ("0,5", 0.5),
        ("2", 2),
        ("1e-3", 0.001),
        ("TRUE", True),
        ("WAHR", True),
        ("FAUX", False),
        ("faux", "faux"),
        ("[1, 0.5]", [1, 0.5]),
        ('"""7"""', "7"),
        ("a fox, red", "a fox, red"),
    ],
)
def test_a_column_holds_one_argument_of_the_pipeline(read, cell, value):
    (row,) = read(f'Diffusers Kwargs.Some Value;diffusers_kwargs.K;diffusers_kwargs\n{cell};1;{{"eta": 0}}\n')
    assert row.values == {"diffusers_kwargs": {"eta": 0, "some_value": value, "K": 1}}
    assert type(row.values["diffusers_kwargs"]["some_value"]) is type(value)


def test_a_header_may_have_no_field_but_an_argument(read):
    assert read("diffusers_kwargs.eta;id\n0,5;a\n") == [Row(2, {"diffusers_kwargs": {"eta": 0.5}}, None, {"id": "a"})]


def test_files_in_any_argument_start_from_the_table(read, tmp_path):
    (tmp_path / "a.mp4").touch()
    given = {"conditions": [{"frames": "b.mp4", "mode": "first"}], "guide": "a.mp4", "prompt_2": "b.mp4"}
    (row,) = read(json.dumps({"diffusers_kwargs": given}), "rows.jsonl")
    moved = {"conditions": [{"frames": f"{tmp_path}/b.mp4", "mode": "first"}], "guide": f"{tmp_path}/a.mp4"}
    assert row.values["diffusers_kwargs"] == given | moved


@pytest.mark.parametrize("field", MEDIA_FIELDS)
def test_every_media_field_starts_from_the_table(read, field, tmp_path):
    other = "video_path" if field == "image_path" else "image_path"  # which a mask needs
    (row,) = read(f"{field},{other}\nin/[1].x,y\n")
    assert row.values[field] in (f"{tmp_path}/in/[1].x", [f"{tmp_path}/in/[1].x"])


def test_the_output_name_and_the_users_own_columns(read):
    rows = read("# Spring campaign\nID,Prompt,# Client's SKU,Output File Name,Notes\n007,a fox,A-1,fox.png,\n")
    assert rows == [Row(3, {"prompt": "a fox"}, "fox.png", {"id": "007", "# Client's SKU": "A-1"})]


@pytest.mark.parametrize(
    ("defaults", "row", "values"),
    [
        ({"width": 64, "seed": 1}, {"seed": 2}, {"width": 64, "seed": 2}),
        ({"image_path": ["/a.png"]}, {"mask_path": "/m.png"}, {"image_path": ["/a.png"], "mask_path": "/m.png"}),
        ({"diffusers_kwargs": {"a": 1, "b": 1}}, {"diffusers_kwargs.b": 2}, {"diffusers_kwargs": {"a": 1, "b": 2}}),
        ({"lora_path": ["x/a"], "lora_scale": [2]}, {"lora_path": "x/b"}, {"lora_path": ["x/b"]}),
        ({"lora_path": ["x/a"], "lora_scale": [2]}, {"lora_scale": 3}, {"lora_path": ["x/a"], "lora_scale": [3]}),
        ({"lora_scale": [2]}, {"lora_path": "x/b"}, {"lora_path": ["x/b"], "lora_scale": [2]}),
        ({"scheduler": "a", "scheduler_config": {"shift": 2}}, {"scheduler": "b"}, {"scheduler": "b"}),
        ({"cache_plan": "p.json", "speedup": 3}, {"speedup": 5}, {"cache_plan": "p.json", "speedup": 5}),
        ({"cache_plan": "p.json"}, {"speedup": "1"}, {"speedup": 1}),
        ({"speedup": 3}, {"cache_backend": "cache_dit"}, {"cache_backend": "cache_dit"}),
    ],
)
def test_a_row_replaces_the_defaults_that_belong_together(defaults, row, values, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    assert list(read_rows(tmp_path / "rows.jsonl", defaults)) == [Row(1, values)]


def test_reading_can_go_on_after_a_bad_row(tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,width\na,0\nb,64\nc,64,64\n\nd,wide\ne,32\n")
    bad = []
    rows = read_rows(tmp_path / "rows.csv", on_error=lambda number, error: bad.append(number))
    assert ([row.number for row in rows], bad) == ([3, 7], [2, 4, 6])


def test_a_table_may_be_larger_than_other_text_files(read):
    assert len(read("prompt\n" + f"{'a fox ' * 15_000}\n" * 200)) == 200  # 18 MB


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "r.csv",
            "Title\nprompt,Steps\na,4",
            "row 2: 'Steps' is not a request field; did you mean num_inference_steps",
        ),
        ("r.csv", "prompt,seed,Seed\na,1,2", "row 1: seed is given twice"),
        ("r.csv", "prompt,Client\na,b", "row 1: 'Client' is not a request field; .* of your own starts with #"),
        ("r.csv", "diffusers_kwargs.k;seed\n1.024;1", "row 2: diffusers_kwargs.k: 1.024 could be thousands"),
        ("r.jsonl", '{"diffusers_kwargs": {"k": 1}, "diffusers_kwargs.k": 2}', "line 1: .* k also has a column"),
        ("r.jsonl", '{"output_file_name": 7}', "line 1: output_file_name: should be text"),
        ("r.csv", "a fox,1\nan owl,2", "has no header"),
        ("r.csv", "", "has no header"),
        ("r.csv", "prompt,seed\n,\n", "has no requests"),
        ("r.csv", "prompt,negative_prompt\na fox, red,\n", "row 2: it has 3 cells, and the header has 2"),
        ("r.csv", "prompt,,seed\na,b,1", "row 2: column 2 holds 'b', and has no header"),
        ("r.csv", "prompt\na\nPrompt\nb", "row 3: it repeats the header"),
        ("r.csv", 'seed,prompt\n1,"a\nb"\n2,"c\n3,d\n', "row 3: a cell is too long or has a stray quote"),
        ("r.csv", "prompt,width\na,64\nTotal,64", "row 3: it starts with 'Total'"),
        ("r.csv", "```csv\nprompt,width\na,64\n```", "row 4: it starts with '```'"),
        ("r.csv", "prompt;seed\na;1.000", "row 2: seed: 1.000 could be thousands or a decimal; write 1000$"),
        ("r.csv", "prompt;audio_length\na;1,200", "row 2: audio_length: 1,200 could be .*; write 1200, or 1,2000"),
        ("r.csv", 'prompt,lora_scale\na,"1,1"', "row 2: lora_scale: 1,1 could be one number or two"),
        ("r.csv", "prompt,seed\na,1.23457E+18", "row 2: seed: 1.23457E.18 was rounded by a spreadsheet"),
        ("r.csv", "prompt;Steps;Negative\na;4;b", "'Steps' is not .* 'Negative' is not .* mean negative_prompt"),
        *(
            ("r.csv", f"prompt;seed\n{cell};1", "row 2: prompt: .* is a spreadsheet's error")
            for cell in ("#N/A", "#NV", "#NAME?", "#BEZUG!", "#DIV/0!", "#¡VALOR!", "Err:502")
        ),
        ("r.xlsx", "PK\3\4\0", "is a workbook; save its sheet as CSV UTF-8"),
        ("r.csv", "prompt,width\na,64\n\nb,0", "row 4: width: should be greater than or equal to 1"),
        ("r.csv", "prompt,image_path\na,Ann's.png", "row 2: image_path: .* is no file, and as a list it has an open"),
        ("r.csv", "prompt,cache_config\na,{rdt}", "row 2: cache_config: the cell is not valid JSON"),
        ("r.jsonl", '{"seed": 1}\n\n{"seed": 1,}', "line 3: it is not valid JSON"),
        ("r.jsonl", '["a fox"]', "line 1: it is not a JSON object"),
        ("r.jsonl", '{"promt": "a"}', "line 1: 'promt' is not a request field; did you mean prompt"),
        ("r.jsonl", '{"seed": 1, "Seed": 2}', "line 1: seed is given twice"),
        ("r.jsonl", "\n", "has no requests"),
    ],
)
def test_errors_name_the_file_the_row_and_the_cause(read, tmp_path, name, text, message):
    with pytest.raises(RequestError, match=message) as caught:
        read(text, name)
    assert caught.value.field == "requests"
    assert caught.value.reason.startswith(str(tmp_path / name))


def test_a_later_error_can_name_its_row():
    error = row_error(Path("rows.csv"), 7, RequestError("is too wide; lower it", "width"))
    assert str(error) == "requests: rows.csv, row 7: width: is too wide; lower it"


def test_the_reader_needs_no_torch():
    code = "import sys, impasto.request_rows; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
