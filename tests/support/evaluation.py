"""Two small tasks for lm_eval, one of each kind, written for these tests."""

import json
import os
import subprocess
import sys

import yaml

_QUESTIONS = [
    ("The capital of France is", ["Paris", "Rome", "a small blue fish"], 0),
    ("Two plus two is", ["seven", "four", "zero"], 1),
    ("The opposite of hot is", ["warm", "green", "cold"], 2),
    ("The capital of Burkina Faso is", ["Paris", "Ouagadougou", "Bamako"], 1),
    ("Seventeen times three is", ["51", "17", "3"], 0),
]
_TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": [".", ",", "\n"], "max_gen_toks": 8, "do_sample": False, "temperature": 0},
        "filter_list": [
            {"name": "stripped", "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}]}
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def evaluate(scratch, back_end, arguments):
    """Each task's scores, and its responses by question."""
    folder = scratch / back_end
    folder.mkdir()
    lines = [json.dumps(dict(zip(("question", "choices", "answer"), values, strict=True))) for values in _QUESTIONS]
    (data := folder / "questions.jsonl").write_text("\n".join(lines))
    for name, task in _TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, "doc_to_text": "question"} | source | task))
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", arguments, "--device", "cpu"]
    command += ["--include_path", folder, "--tasks", ",".join(_TASKS), "--batch_size", "4"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "NO_PROXY": "127.0.0.1"}
    subprocess.run([*command, "--log_samples", "--output_path", folder / "out"], env=os.environ | offline, check=True)
    [results] = folder.rglob("results_*.json")
    samples = {name: next(folder.rglob(f"samples_{name}_*.jsonl")).read_text().splitlines() for name in _TASKS}
    responses = {name: [json.loads(line)["resps"] for line in lines] for name, lines in samples.items()}
    return json.loads(results.read_text())["results"], responses
