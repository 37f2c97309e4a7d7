"""Chat with SmolLM2 in the terminal. It needs the `transformers` extra, and runs on a GPU or the CPU.

python examples/chat.py [HUB_NAME]

The first run downloads the model and builds its engine in this folder. Later ones need neither torch nor the network.
"""

import sys
from pathlib import Path

import tensorkiln as tk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_ANSWER = 256


def engine_for(model: str) -> tk.Engine:
    path = Path(f"{Path(model).name}.engine")
    if not path.exists():
        tk.build(model, progress=True).save(path)
    return tk.load(path)


def chat(engine: tk.Engine) -> None:
    messages = []
    print("> ", end="", flush=True)
    for line in sys.stdin:
        messages.append({"role": "user", "content": line.strip()})
        answer = ""
        for piece in tk.generate(engine, messages, max_tokens=LONGEST_ANSWER, temperature=0.2, top_k=50, stream=True):
            answer += piece
            print(piece, end="", flush=True)
        messages.append({"role": "assistant", "content": answer})
        print("\n> ", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        chat(engine_for(sys.argv[1] if len(sys.argv) > 1 else MODEL))
    except tk.Error as error:
        sys.exit(str(error))
