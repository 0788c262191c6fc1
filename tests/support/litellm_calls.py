"""Calls three servers through LiteLLM, and pickles what it returns: `litellm_calls.py IMAGES VIDEOS GRAPH KEY FOLDER`.

It runs as a process of its own, since importing LiteLLM changes the environment and starts threads.
"""

import os
import pickle
import sys
import time
from pathlib import Path

# Or LiteLLM would download its price list and tokenizers, and read any .env file.
os.environ.update(LITELLM_OFFLINE_MODE="true", LITELLM_LOCAL_MODEL_COST_MAP="true", LITELLM_MODE="PRODUCTION")
os.environ["LITELLM_RUST"] = "false"  # native code would not pass through the audit hook


def stay_on_loopback(event, arguments):
    """An audit hook. It ends the process, since LiteLLM would catch an exception."""
    if event in ("socket.connect", "socket.sendto"):  # a numeric address needs no look-up
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        print(f"LiteLLM tried to reach {host}", file=sys.stderr, flush=True)
        os._exit(1)


def image_calls(litellm, server, folder):
    made = {
        name: litellm.image_generation(model=f"openai/{name}", prompt="a red ring", **server).data[0].model_dump()
        for name in ("dall-e-3", "gpt-image-1", "demo")
    }
    with (folder / "in.png").open("rb") as image:
        edited = litellm.image_edit(model="openai/gpt-image-1", image=image, prompt="a red ring", **server)
    return made | {"edit": edited.data[0].model_dump()}


def video_calls(litellm, server):
    job = litellm.video_generation(model="openai/sora-2", prompt="a fox", **server)
    while litellm.video_status(video_id=job.id, **server).status in ("queued", "in_progress"):
        time.sleep(0.05)
    return {"video": litellm.video_content(video_id=job.id, **server)}


def graph_calls(litellm, server, folder):
    chat = {"model": "openai/gpt-4o", "messages": [{"role": "user", "content": "one two"}]} | server
    with (folder / "in.wav").open("rb") as audio:
        transcript = litellm.transcription(model="openai/whisper-1", file=audio, **server)
    answer = litellm.completion(**chat).choices[0].message
    later = [*chat["messages"], answer, {"role": "user", "content": "three"}]
    return {
        "speech": litellm.speech(model="openai/tts-1", voice="alloy", input="a b c", **server).content,
        "transcript": transcript.text,
        "chat": answer.content,
        "second turn": litellm.completion(**chat | {"messages": later}).choices[0].message.content,
        "stream": [chunk.choices[0].delta.content for chunk in litellm.completion(**chat, stream=True)],
    }


if __name__ == "__main__":
    sys.addaudithook(stay_on_loopback)
    import litellm

    *urls, key, folder = sys.argv[1:]
    images, videos, graph = ({"api_base": f"{url}/v1", "api_key": key} for url in urls)
    folder = Path(folder)
    results = image_calls(litellm, images, folder) | video_calls(litellm, videos) | graph_calls(litellm, graph, folder)
    (folder / "results.pickle").write_bytes(pickle.dumps(results))
