"""SFT rows into tokens, with the answers marked."""

import json
import logging
from collections.abc import Sequence
from typing import Any

import jinja2

from maple_train.data.sources import Record

logger = logging.getLogger(__name__)

Message = dict[str, Any]

PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message['role'] | capitalize }}:{{ '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '' }}{{ '\\n' }}"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "problem", "instruction", "query", "input")
_ANSWERS = ("response", "completion", "output", "solution", "answer")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}


def adds_bos(tokenizer: Any) -> bool:
    bos = tokenizer.bos_token_id
    return bos is not None and tokenizer("a")["input_ids"][:1] == [bos]


def ensure_chat_template(tokenizer: Any) -> bool:
    """Give a base model's tokenizer a plain template if it has none, and say whether that was needed."""
    if tokenizer.chat_template:
        return False
    tokenizer.chat_template = ("{{ bos_token }}" if adds_bos(tokenizer) else "") + PLAIN_TEMPLATE
    return True


def stop_at_end_of_turn(llm: Any, tokenizer: Any) -> None:
    """Make generation end at the token that closes an answer, which a base model's eos often is not."""
    chat = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Reply"}]
    after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("Reply")[2].lstrip()
    closers = [number for token, number in tokenizer.get_added_vocab().items() if after.startswith(token)]
    ends = llm.generation_config.eos_token_id
    ends = [] if ends is None else [ends] if isinstance(ends, int) else list(ends)
    if new := [number for number in closers if number not in ends]:
        llm.generation_config.eos_token_id = ends + new


def messages_of(record: Record, field: str | None) -> list[Message]:
    """The conversation in a row: a list of messages, or a prompt and an answer."""
    prompt, answer = record.find(_PROMPTS), record.find([field] if field else _ANSWERS)
    chat = record.find([field] if field else _CHATS)
    if chat and not (field and prompt):
        messages = _conversation(record, record.values[chat])
    elif prompt and answer:
        messages = _turns(record, answer, "assistant")
        if not any(message["role"] == "user" for message in messages):  # Else it repeats the prompt.
            messages[:0] = _turns(record, prompt, "user")
            for extra in (record.find(["input"]), record.find(["context"])):
                if extra and extra != prompt and (text := _text(record, record.values[extra])):
                    messages[0]["content"] += f"\n\n{text}"
        if (system := record.find(["system", "system_prompt"])) and record.values[system]:
            messages[:0] = _turns(record, system, "system")
    else:
        raise record.error(
            f"has neither `messages` nor a prompt ({', '.join(_PROMPTS)}) with an answer "
            f"({field or ', '.join(_ANSWERS)}). Its columns are: {', '.join(map(str, record.values))}."
        )
    if not any(_is_answer(message) for message in messages[1:]):
        raise record.error("has no answer to learn from: no assistant message with text follows a prompt.")
    return messages


def _is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or message.get("tool_calls"))


def _turns(record: Record, key: str, role: str) -> list[Message]:
    value = record.values[key]
    if isinstance(value, list):
        return _conversation(record, value)
    return [{"role": role, "content": _text(record, value)}]


def _conversation(record: Record, value: Any) -> list[Message]:
    if isinstance(value, str):  # A CSV file can only hold the list as JSON.
        try:
            value = json.loads(value)
        except ValueError:
            value = None
    if not isinstance(value, list) or not all(isinstance(turn, dict) for turn in value):
        raise record.error('should hold a list of messages such as {"role": "user", "content": "..."}.')
    messages = []
    for turn in value:
        turn = {key: item for key, item in turn.items() if item is not None}
        role = str(turn.pop("role", None) or turn.pop("from", "")).strip().lower()
        content = turn.pop("content", turn.pop("value", "" if turn.get("tool_calls") else None))
        if not role:
            raise record.error("has a message without a role.")
        messages.append({**turn, "role": _ROLES.get(role, role), "content": _text(record, content)})
    return messages


def _text(record: Record, value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "".join(_text(record, part["text"]) for part in value)
    if not isinstance(value, str | int | float):
        raise record.error(f"has {value!r:.60} where the text of a message is expected.")
    return record.checked(str(value))


def tokenise_chat(tokenizer: Any, record: Record, field: str | None) -> tuple[list[int], list[bool]]:
    """A row's tokens under the tokenizer's template, and which of them an assistant's turn is made of."""
    messages = messages_of(record, field)

    def render(count: int, ask: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=ask)
        except jinja2.TemplateError as error:
            raise record.error(f"is refused by the model's chat template: {error}") from None

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    text = render(len(messages))
    ids = encode(text)
    scored, stop = [False] * len(ids), 0
    for turn, message in enumerate(messages):
        if not turn or not _is_answer(message):
            continue
        before, through = render(turn, ask=True), render(turn + 1)
        if text.startswith(through.rstrip()) and text.startswith(before):
            start, stop = len(before), len(through.rstrip())
        else:  # Some templates rewrite earlier turns, for one to drop their reasoning.
            shared = _shared_length(text, before)
            start, stop = _find_answer(tokenizer, record, text, message["content"], max(stop, shared))
        # A token that straddles the start holds some of the answer, so it is scored.
        first, last = (_shared_length(ids, encode(text[:end])) for end in (start, stop))
        scored[first:last] = [True] * (last - first)
    return ids, scored


def _shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _find_answer(tokenizer: Any, record: Record, text: str, content: str, after: int) -> tuple[int, int]:
    """Where `content` lies in `text`, with the special token that closes it."""
    content = content.rpartition("</think>")[2].strip()
    start = text.find(content, after)
    if start < 0:
        raise record.error("has an answer that the model's chat template changes or leaves out.")
    stop = start + len(content)
    closers = [token for token in tokenizer.get_added_vocab() if text.startswith(token, stop)]
    return start, stop + max(map(len, closers), default=0)
