"""Times `serve` with one client and with sixteen, each of which sends one sentence at a time.

python -m benchmarks.serving MODEL FILE --from en --to de
"""

import argparse
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import psutil

from benchmarks.shared import machine, ratio

CLIENTS = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path, help="A sentence a line.")
    parser.add_argument("--from", dest="source", required=True)
    parser.add_argument("--to", dest="target", required=True)
    parser.add_argument("--sentences", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options, server_options = parser.parse_known_args()
    sentences = list(dict.fromkeys(options.file.read_text(encoding="utf-8").splitlines()))[: options.sentences]

    command = [sys.executable, "-m", "hf_zeroshot", "serve", options.model, "--port", "0", *server_options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(found[0] for line in server.stderr if (found := re.search(r"http://[\d.]+:\d+", line)))

            def ask(sentence: str) -> str:
                form = urlencode({"q": sentence, "source": options.source, "target": options.target})
                with urlopen(f"{url}/translate", form.encode()) as answer:
                    return json.load(answer)["translatedText"]

            ask(sentences[0])
            clock: dict[int, list[float]] = {1: [], CLIENTS: []}
            processor: dict[int, list[float]] = {1: [], CLIENTS: []}
            answers = {}
            for _ in range(options.rounds):
                for clients in clock:
                    began, used = time.perf_counter(), sum(psutil.Process(server.pid).cpu_times()[:2])
                    with ThreadPoolExecutor(clients) as pool:
                        answers[clients] = list(pool.map(ask, sentences))
                    clock[clients].append(time.perf_counter() - began)
                    processor[clients].append(sum(psutil.Process(server.pid).cpu_times()[:2]) - used)
        finally:
            server.terminate()

    print(f"{machine()}; {len(sentences)} sentences, {options.rounds} rounds")
    print(f"{CLIENTS} clients' throughput ÷ one's, by the clock: {ratio(clock[1], clock[CLIENTS])}")
    print(f"the same, by the server's processor time: {ratio(processor[1], processor[CLIENTS])}")
    print(f"equal answers: {sum(map(str.__eq__, answers[1], answers[CLIENTS]))} of {len(sentences)}")


if __name__ == "__main__":
    main()
