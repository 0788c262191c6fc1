"""A server under a proxy's path prefix, and called by the pages of other origins."""

import re
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect

from impasto import RequestError
from impasto.server.options import ServeOptions

from chromium import launch_chromium
from echo_server import SYNC, completes, create, echo_server
from proxy import proxy
from serving import PATIENCE, Server, finished, refusal
from web_site import web_site

KEY, PREFIX = "s3cret-key", "/apps/img"
APP, OTHER = "https://app.example", "https://other.example"  # only ever the values of headers
ALLOWS = "access-control-allow-origin"
PREFLIGHT = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization,x-stainless-os"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ["--root-path", f"{PREFIX}/", "--allowed-origins", APP, "--max-body-mb", 0.01]
    with echo_server(tmp_path_factory.mktemp("prefixed"), *flags, key=KEY) as server:
        yield server


@pytest.mark.parametrize("strips", [True, False])
def test_every_link_stays_under_the_prefix(server, strips):
    with proxy(server, PREFIX, strips) as outside, httpx.Client(trust_env=False, timeout=PATIENCE) as http:
        assert http.get(f"{outside.url}/health").json()["status"] == "ok"
        refusal(http.get(f"{outside.url}/v1/models"), 401)
        http.headers["Authorization"] = f"Bearer {KEY}"
        job = http.post(f"{outside.url}/v1/videos", json={"prompt": "a", "seed": 1}).json()
        assert completes(server, job)
        (output,) = http.get(f"{outside.url}/v1/videos/{job['id']}").json()["outputs"]
        assert output["url"].startswith(f"{outside.url}/v1/") and http.get(output["url"]).text == "a 1;"
        for page in (outside.url, f"{outside.url}/", f"{outside.url}/docs"):
            links = re.findall(r'(?:src|href)="(?!data:)([^"]+)"', http.get(page).text)
            assert {http.get(urljoin(page, link)).status_code for link in links} == {200}
        description = http.get(f"{outside.url}/openapi.json").json()
        assert description["servers"] == [{"url": PREFIX}] and "/v1/videos" in description["paths"]
        assert f"{PREFIX}/docs lists" in refusal(http.get(f"{outside.url}/v1/videos/"), 404)["message"]
    assert outside.lost == []


def test_a_route_is_the_same_with_and_without_the_prefix(server):
    job = create(server, "a", key="once")
    again = server.http.post(f"{PREFIX}/v1/videos", json={"prompt": "a"}, headers={"Idempotency-Key": "once"})
    assert again.json()["id"] == job["id"]
    refusal(server.http.get(f"{PREFIX}v1/models"), 404)


def test_a_result_url_has_the_proxys_host_and_scheme(server):
    job = finished(server, create(server, "a")["id"])
    seen = server.http.get(f"/v1/videos/{job['id']}", headers={"Host": "app.example", "X-Forwarded-Proto": "https"})
    assert seen.json()["outputs"][0]["url"] == f"{APP}{PREFIX}/v1/videos/{job['id']}/content?index=0"


def test_a_prefix_that_hides_the_servers_own_paths_is_refused(echo):
    server = echo("--root-path", "/v1").start()
    assert server.process.wait(PATIENCE) != 0 and "--root-path: is the start of one of the server's own" in server.log


def test_a_preflight_needs_no_key_and_every_reply_is_readable(server):
    url, page = f"{server.url}{PREFIX}{SYNC}", {"Origin": APP, "Sec-Fetch-Site": "cross-site"}
    asked = httpx.options(url, headers=page | PREFLIGHT, trust_env=False)
    assert (asked.status_code, asked.headers[ALLOWS]) == (200, APP)
    assert asked.headers["access-control-allow-headers"] == PREFLIGHT["Access-Control-Request-Headers"]
    assert "access-control-allow-credentials" not in asked.headers
    replies = {
        200: server.http.post(url, json={"prompt": "a"}, headers=page),
        400: server.http.post(url, json={"n": 0}, headers=page),
        401: httpx.post(url, json={}, headers=page, trust_env=False),
        403: server.http.post(url, json={}, headers=page, auth=("anyone", KEY)),  # a password that a browser remembers
        404: server.http.get("/nothing", headers=page),
        413: server.http.post(url, json={"prompt": "a" * 20_000}, headers=page),
    }
    for status, reply in replies.items():
        assert (reply.status_code, reply.headers[ALLOWS]) == (status, APP)
    assert ALLOWS not in httpx.options(url, headers={"Origin": OTHER} | PREFLIGHT, trust_env=False).headers
    assert ALLOWS not in server.http.get("/v1/models", headers={"Origin": OTHER}).headers


def test_with_no_key_only_the_named_origins_may_post(echo):
    server = echo("--allowed-origins", APP).start().ready()

    def post(origin, **headers):
        return server.http.post(SYNC, json={"prompt": "a"}, headers={"Origin": origin} | headers)

    assert post(APP).status_code == 200
    for origin in (OTHER, f"{APP}.other.example", f"{APP}:8443", "null"):
        assert "--allowed-origins" in refusal(post(origin), 403)["message"]
    assert refusal(post(APP, Host="app.example"), 403)["code"] == "unknown_host"


def test_origins_are_spelled_as_browsers_send_them():
    given = ["HTTPS://App.example:443/", "http://a:80", "http://a:8080", "https://a:80", "http://[::1]:3000", "*"]
    want = [APP, "http://a", "http://a:8080", "https://a:80", "http://[::1]:3000", "*"]
    assert ServeOptions.parse({"allowed_origins": given, "api_key": KEY}).allowed_origins == want


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("allowed_origins", [origin]) for origin in ("app.example", f"{APP}/page", "https://*.example", "null", "*")),
        *(("root_path", path) for path in ("img", "//img", "/a/../b", '/a"b', APP)),
        ("model_alias", [""]),
    ],
)
def test_a_bad_option_is_refused_by_name(field, value):
    with pytest.raises(RequestError) as caught:
        ServeOptions.parse({field: value})
    assert caught.value.field == field


CALL_FROM_A_PAGE = """async ([url, key]) => {
  const headers = { Authorization: `Bearer ${key}`, "Content-Type": "application/json" };
  const reply = await fetch(url, { method: "POST", headers, body: '{"prompt": "a", "response_format": "url"}' });
  const body = await reply.json();
  if (!reply.ok) return [body.error.code, reply.headers.has("WWW-Authenticate")];
  return [body.data[0].url, (await (await fetch(body.data[0].url, { headers })).blob()).type];
}"""


@pytest.mark.long
def test_in_a_browser(tmp_path):
    with web_site({"/": b"<p>"}) as app, web_site({"/": b"<p>"}) as other, launch_chromium() as browser:
        flags = ["--root-path", PREFIX, "--allowed-origins", app.url, "--num-inference-steps", 2]
        with Server(tmp_path, "demo", *flags, key=KEY) as server, proxy(server, PREFIX, strips=True) as outside:
            tab, failed = browser.new_page(http_credentials={"username": "anyone", "password": KEY}), []
            tab.set_default_timeout(PATIENCE * 1000)
            tab.on("response", lambda reply: reply.ok or failed.append(f"{reply.status} {reply.url}"))
            tab.goto(outside.url)
            tab.get_by_label("Prompt", exact=True).fill("a red ring")
            tab.locator("form").get_by_role("button", name="Generate", exact=True).click()
            expect(tab.locator(".message")).to_have_text("Done.", timeout=PATIENCE * 1000)
            tab.get_by_role("link", name="API", exact=True).click()
            tab.wait_for_url(f"{outside.url}/docs")
            late_preview = rf"404 {re.escape(outside.url)}/.*variant=preview"  # the job may end before it is fetched
            assert ([each for each in failed if not re.match(late_preview, each)], outside.lost) == ([], [])

            tab, route = browser.new_page(), f"{server.url}{PREFIX}/v1/images/generations"
            tab.goto(app.url)
            url, kind = tab.evaluate(CALL_FROM_A_PAGE, [route, KEY])
            assert url.startswith(f"{server.url}{PREFIX}/v1/images/") and kind == "image/png"
            assert tab.evaluate(CALL_FROM_A_PAGE, [route, "wrong"]) == ["invalid_api_key", True]
            tab.goto(other.url)
            with pytest.raises(Exception, match="Failed to fetch"):
                tab.evaluate(CALL_FROM_A_PAGE, [route, KEY])
