"""Write home_commands.jsonl and .csv: requests to a home assistant, each answered with a line of JSON.

The rows are synthetic: seeded combinations of the model-written phrases below.
"""

import csv
import json
import random
from pathlib import Path

ROOMS = ["kitchen", "bedroom", "bathroom", "living room", "office", "hall", "basement", "nursery", "studio",
         "dining room", "porch", "library", "pantry", "gym"]  # fmt: skip
SWITCHED = ["lights", "fan", "heater", "radio", "TV", "lamp", "speaker", "kettle"]
OPENED = ["blinds", "window", "door", "curtains"]
LEVELLED = ["lights", "fan", "heater", "thermostat", "speaker", "lamp"]
PHRASES = {
    "on": (SWITCHED, ["turn on the {room} {device}", "switch the {device} on in the {room}",
                      "start the {device} in the {room}", "put the {room} {device} on"]),
    "off": (SWITCHED, ["turn off the {room} {device}", "switch the {device} off in the {room}",
                       "stop the {device} in the {room}", "kill the {room} {device}"]),
    "open": (OPENED, ["open the {room} {device}", "open up the {device} in the {room}"]),
    "close": (OPENED, ["close the {room} {device}", "shut the {device} in the {room}"]),
    "set": (LEVELLED, ["set the {room} {device} to {value}", "put the {device} in the {room} at {value}",
                       "turn the {room} {device} down to {value}", "raise the {room} {device} to {value}"]),
}  # fmt: skip
FRAMES = [
    "{}.",
    "Please {}.",
    "Can you {}?",
    "{}, please.",
    "Hey, {}!",
    "I'm back, so {}.",
    "Would you {} now?",
]
ROWS = 240


def make_row(rng: random.Random) -> tuple[str, str]:
    action = rng.choice(["on", "off", "open", "close", "set", "set"])
    devices, phrases = PHRASES[action]
    command: dict[str, str | int] = {
        "room": rng.choice(ROOMS),
        "device": rng.choice(devices),
        "action": action,
    }
    if action == "set":
        command["value"] = rng.randint(1, 99)
    request = rng.choice(FRAMES).format(rng.choice(phrases).format(**command))
    return request[0].upper() + request[1:], json.dumps(command)


def main() -> None:
    rng = random.Random(0)
    answers: dict[str, str] = {}
    while len(answers) < ROWS:
        request, answer = make_row(rng)
        answers[request] = answer
    with Path(__file__).with_name("home_commands.jsonl").open("w") as file:
        for request, answer in answers.items():
            messages = [{"role": "user", "content": request}, {"role": "assistant", "content": answer}]
            print(json.dumps({"messages": messages}), file=file)
    with Path(__file__).with_name("home_commands.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([("request", "reply"), *answers.items()])


if __name__ == "__main__":
    main()
