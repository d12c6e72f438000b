def test_model(nnmcu_case, nnmcu_check):
    nnmcu_check(nnmcu_case)
