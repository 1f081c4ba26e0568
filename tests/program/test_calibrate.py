"""calibrate --against. The rows from real GPUs are checked in arithmetic/hardware_test.cpp."""

# 1 * 2 + 3 * 4 + 0.5 = 14.5
HEADER = "profile=gtx1660 input=fp16 accumulate=fp16 terms=2\n"
ROW = "3f800000 40400000 40000000 40800000 3f000000 41680000\n"


def test_agreeing_rows_pass_however_the_file_was_saved(amp):
    text = f"\ufeff# a comment\n{HEADER}\n{ROW}{ROW.upper()}".replace("\n", "\r\n")
    (amp.folder / "rows.txt").write_bytes(text.encode())
    assert "0 of 2 rows differ" in amp("calibrate --against rows.txt").stdout


def test_differing_rows_are_counted_and_the_first_few_shown(amp):
    (amp.folder / "rows.txt").write_text(HEADER + ROW + ROW.replace("4168", "4170") * 9)
    output = amp("calibrate --against rows.txt", status=1).stdout
    assert "line 3: captured 41700000 (15), emulated 41680000 (14.5)" in output
    assert output.count("captured") == 5
    assert "9 of 10 rows differ" in output


def test_a_malformed_file_is_bad_input_with_its_line_number(amp):
    (amp.folder / "rows.txt").write_text(HEADER + ROW + ROW[9:])
    assert "rows.txt:3: " in amp("calibrate --against rows.txt", status=2).stderr
