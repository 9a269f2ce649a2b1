import itertools

import openai
import pytest

from tests.support.real import KEY, fresh_prompt

pytestmark = pytest.mark.timeout(600)


async def test_later_turns_find_their_cache_through_either_replica(real):
    if len(real.urls["prefill"]) < 2:
        pytest.skip("needs two prefillers")
    replicas = itertools.cycle(
        [openai.AsyncOpenAI(base_url=f"{each.url}/v1", api_key=KEY) for each in real.replicas]
    )
    chats = [[{"role": "user", "content": fresh_prompt(topic)}] for topic in ("a", "b", "c")]
    prefillers, earlier_tokens = set(), {}
    for turn, (number, messages) in itertools.product(range(3), enumerate(chats)):
        raw = await next(replicas).chat.completions.with_raw_response.create(
            model=real.model, messages=messages, max_tokens=8, temperature=0
        )
        answer = raw.parse()
        cached = answer.usage.prompt_tokens_details.cached_tokens
        print(f"chat {number}, turn {turn}: {cached} of {answer.usage.prompt_tokens} tokens cached")
        # More than the template's own start, which every prefiller has.
        assert not turn or cached > earlier_tokens[number] / 2
        earlier_tokens[number] = answer.usage.prompt_tokens
        prefillers.add(raw.headers["x-prefill-backend"])
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
        messages.append({"role": "user", "content": "Go on. " * 10})
    assert len(prefillers) > 1
