import json

from examples.notes import app
from tests.support.serving import serving
from tests.support.wire import accept, text_of, wire


async def test_rest_and_mcp_share_the_notes(revision, http, tmp_path, monkeypatch):
    monkeypatch.setenv("NOTES_DB", str(tmp_path / "notes.db"))
    async with serving(app) as url, wire(f"{url}/mcp", revision) as client:
        await client.watch("notes://all")
        assert (await http.post(f"{url}/notes", json={"title": "Milk"})).status == 201
        assert (await client.until("notifications/resources/updated"))[0]["uri"] == "notes://all"
        read = await client.complete("resources/read", {"uri": "notes://note/1"})
        assert json.loads(read["result"]["contents"][0]["text"]) == {"id": 1, "title": "Milk", "text": ""}

        await client.call("replace_note", {"note_id": 1, "title": "Milk", "text": "oat"})
        found = await client.call("search_notes", {"words": "OAT"})
        assert found["result"]["structuredContent"] == {"result": [{"id": 1, "title": "Milk", "text": "oat"}]}

        client.answers["elicitation/create"] = accept(sure=True)
        assert text_of(await client.call("delete_note", {"note_id": 1})) == "deleted"
        assert await (await http.get(f"{url}/notes")).json() == []
        await client.until("notifications/resources/updated", 3)
