from scripts.benchmarks.table import Row, table


def test_a_target_is_judged_against_the_best_peer_in_the_direction_of_its_unit():
    figures = {"jaxlm": [9, 12, 30], "peer, slow": [4], "peer, fast": [10], "limit": [24]}
    text = table([Row("a", "tokens/s", figures, {"peer": 1.3, "limit": 0.5}), Row("b", "GB", figures, {"peer": 1})])
    cells = [[cell.strip() for cell in line.split("|")[-3:-1]] for line in text.splitlines()[2:]]
    assert cells[1:4] == [["3.00", ""], ["1.20", "1.3: **missed**"], ["0.50", "0.5: met"]]
    assert cells[5:] == [["0.33", "1: **missed**"], ["0.83", ""], ["2.00", ""]]
