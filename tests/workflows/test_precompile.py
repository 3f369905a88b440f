from dehusk.workflows import precompile


def test_tasks_leave_no_compilation_pending(monkeypatch):
    task_counts = []

    def run_in_process(function, tasks, workers):
        task_counts.append(len(tasks))
        return [(task, function(task)) for task in tasks]

    monkeypatch.setattr(precompile, "map_isolated", run_in_process)
    with monkeypatch.context() as patch:
        patch.setattr(precompile, "is_compilation_pending", lambda kernel: True)
        for feature_set in ("ember3", "packware"):
            precompile.precompile_kernels(feature_set, workers=2)
    assert task_counts == [8, 6]
    for feature_set in ("ember3", "packware"):
        precompile.precompile_kernels(feature_set, workers=2)
    assert task_counts == [8, 6]
