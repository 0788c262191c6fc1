"""Two stages for words.yaml. A factory runs once, in the stage's process, and returns the stage."""


def splitter(separator=" "):
    def split(payload):
        words = payload["text"].split(separator)
        yield from words  # each goes downstream at once
        return {"words": len(words)}

    return split


def shouter(ending):
    def shout(payload, chunks, context):
        for word in chunks:
            yield word.upper() + ending  # with no stream_to, to the client
        return context.payload()  # what split returned

    return shout
