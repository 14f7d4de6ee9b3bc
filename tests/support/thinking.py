"""Small chat templates with the habits of published ones, and a tokenizer to go with them."""

from tests.support.families import vocabulary

# Like Qwen3's, it keeps only the last turn's reasoning, and closes the block in the prompt if thinking is off.
THINKING = (
    "{% if persona %}<|im_start|>system\n{{ persona }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ part.text if part.text is defined else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>' if enable_thinking is false }}{% endif %}"
)
# Like LLaVA-1.5's, it ends no turn with a token.
UNSTOPPED = (
    "{% for m in messages %}{{ m.role | upper }}: {{ m.content }} {% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)


def save_tokenizer(folder, template):
    tokenizer = vocabulary("<|endoftext|>", "<|eot|>")
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return folder
