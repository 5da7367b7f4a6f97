from act3d_jax.scoring.judge import Case, RuleJudge


def test_rule_judge_returns_finished_exact_matches():
    judge = RuleJudge()
    assert judge.submit(Case("Colour?", ("blue", "dark red"), "Dark red.")).result(timeout=0) is True
    assert judge.submit(Case("Colour?", ("blue", "dark red"), "red")).result(timeout=0) is False
