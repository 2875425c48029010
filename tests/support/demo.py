"""Compares the demo, through the openai SDK, with the model that it was made from."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from glm_ray.models.loader.demo import SOURCE

QUESTIONS = ["What is the capital of France?", "Name three primary colours, and say why the sky is blue."]


def assert_answers_like_the_source_model(server, questions=QUESTIONS, max_tokens=24):
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    source = AutoModelForCausalLM.from_pretrained(SOURCE, dtype=torch.float32)
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    assert [model.id for model in client.models.list()] == ["demo"]
    answers = []
    for question in questions:
        messages = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = source.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        output = output[0, inputs["input_ids"].shape[1] :]
        answers.append(tokenizer.decode(output, skip_special_tokens=True))

        request = {"model": "demo", "messages": messages, "temperature": 0, "max_tokens": max_tokens}
        reply = client.chat.completions.create(**request)
        assert (reply.choices[0].message.content, reply.usage.completion_tokens) == (answers[-1], len(output))
        chunks = client.chat.completions.create(**request, stream=True)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answers[-1]
    assert "Paris" in answers[0]
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="gpt-4", prompt="hi")
