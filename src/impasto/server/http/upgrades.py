"""Serves a request that offers to upgrade its connection, as `curl --http2` and Java's client do, over HTTP/1.1."""

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NoUpgradeProtocol(HttpToolsProtocol):
    """Uvicorn's HTTP connection, which here ignores an Upgrade header, as RFC 9110 allows.

    The parser stops at the end of such a request's headers, and skips its body. So a new parser is given the headers
    again without that one, and then the rest. A subclass must ignore the first parser's end of the headers and of the
    message, which come while `parser.should_upgrade()`.
    """

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        try:
            while (end := self._parse(data)) is not None:
                self._parse_head_again()
                data = data[end:]
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):  # CONNECT is an upgrade with any headers
            self.logger.warning(message := "Invalid HTTP request received.")
            self.send_400_response(message)

    def _parse(self, data: bytes) -> int | None:
        """Return the offset at which the headers of an upgrade end, or None if all of `data` was parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return int(upgrade.args[0])
        return None

    def _parse_head_again(self) -> None:
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % (name, value) for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)  # after "Connection: close", the old one takes nothing more
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets its own
        self.parser.feed_data(b"\r\n".join([first, *headers, b"", b""]))
