"""A client of /v1/videos. OpenAI's SDK has deprecated its own methods, so this uses its generic `post` and `get`."""

from openai.types import Video, VideoDeleteResponse
from pydantic import Field


class AnySizeVideo(Video):
    """The SDK's type, but for `size`, where it lists only Sora's four."""

    size: str = Field(pattern=r"^(auto|\d+x\d+)$")


class VideoClient:
    """Sends the forms that the SDK sends, and raises its errors."""

    def __init__(self, client):
        self._client = client

    def create(self, input_reference=None, **fields):
        files = [] if input_reference is None else [("input_reference", input_reference)]
        options = {"headers": {"Content-Type": "multipart/form-data"}}
        return self._client.post("/videos", cast_to=Video, body=fields, files=files, options=options)

    def retrieve(self, id):
        return self._client.get(f"/videos/{id}", cast_to=Video)

    def delete(self, id):
        return self._client.delete(f"/videos/{id}", cast_to=VideoDeleteResponse)

    def content(self, id, **query):
        return self._client.get(f"/videos/{id}/content", cast_to=bytes, options={"params": query})

    def ids(self, **query):
        """Yield the id of every job, and fetch each page only when it is needed."""
        while True:
            page = self._client.get("/videos", cast_to=object, options={"params": query})
            yield from (job["id"] for job in page["data"])
            if not page["has_more"]:
                return
            query["after"] = page["last_id"]
