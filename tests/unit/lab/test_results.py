from kvpush_lab.results import results_page, save


def test_runs_on_the_same_code_make_a_range_and_other_code_replaces_them(tmp_path):
    (tmp_path / "page.md").write_text("{{ figures a requests }}\n")
    bounds = {"seconds": ("<=", 2), "leaks": ("==", 0)}
    for code, seconds in (("old", 9), ("new", 2.5), ("new", 1.5)):
        save(tmp_path / "a.json", "go", {"seconds": seconds, "leaks": 0, "requests": 4000, "other": 1}, bounds, code)
    assert results_page(tmp_path).splitlines()[1:] == [
        "2 runs of `go`:",
        "",
        "| Figure | Result | Bound |",
        "| --- | --- | --- |",
        "| `requests` | 4,000 |  |",
        "| `seconds` | **1.5 to 2.5** | <= 2 |",
        "| `leaks` | 0 | == 0 |",
    ]
