"""A notes service on SQLite, with a REST API and MCP over the same data.

Run it with `uvicorn examples.notes:app`. A write through either side notifies the MCP clients that watch the notes.
"""

import os
import sqlite3
from collections.abc import AsyncIterator
from contextlib import closing
from typing import Annotated

from litestar import Litestar, get, post, put
from litestar.di import NamedDependency, Provide
from litestar.exceptions import NotFoundException
from litestar.params import FromPath, FromQuery, JSONBody
from pydantic import BaseModel, Field

from duplex_mcp import Context, Notifier, Server, ToolError
from duplex_mcp.litestar import MCPPlugin

server = Server("notes")


class Draft(BaseModel):
    title: Annotated[str, Field(min_length=1, max_length=200)]
    text: str = ""


class Note(Draft):
    id: int


class Notes:
    """Each write is committed before clients hear of it, so they read what it wrote."""

    def __init__(self, db: sqlite3.Connection, notifier: Notifier) -> None:
        self._db = db
        self._notifier = notifier

    def find(self, note_id: int) -> Note | None:
        row = self._db.execute("SELECT * FROM notes WHERE id = ?", [note_id]).fetchone()
        return Note(**row) if row else None

    def search(self, words: str) -> list[Note]:
        rows = self._db.execute("SELECT * FROM notes WHERE instr(lower(title || ' ' || text), lower(?))", [words])
        return [Note(**row) for row in rows]

    async def add(self, draft: Draft) -> Note | None:
        return await self._write("INSERT INTO notes (title, text) VALUES (?, ?)", draft.title, draft.text)

    async def replace(self, note_id: int, draft: Draft) -> Note | None:
        return await self._write("UPDATE notes SET title = ?, text = ? WHERE id = ?", draft.title, draft.text, note_id)

    async def delete(self, note_id: int) -> Note | None:
        return await self._write("DELETE FROM notes WHERE id = ?", note_id)

    async def _write(self, statement: str, *values: object) -> Note | None:
        with self._db:
            row = self._db.execute(f"{statement} RETURNING *", values).fetchone()
        if row is None:
            return None
        await self._notifier.resource_updated("notes://all")
        await self._notifier.resource_updated(f"notes://note/{row['id']}")
        return Note(**row)


async def provide_notes(notifier: NamedDependency[Notifier]) -> AsyncIterator[Notes]:
    with closing(sqlite3.connect(os.environ.get("NOTES_DB", "notes.db"))) as db:
        db.row_factory = sqlite3.Row
        db.execute("CREATE TABLE IF NOT EXISTS notes (id INTEGER PRIMARY KEY AUTOINCREMENT, title TEXT, text TEXT)")
        yield Notes(db, notifier)


def found(note: Note | None) -> Note:
    if note is None:
        raise NotFoundException("There is no such note")
    return note


# The REST API. `mcp_tool` offers a route to MCP clients too.


@get("/notes", mcp_tool=True)
async def search_notes(notes: NamedDependency[Notes], words: FromQuery[str] = "") -> list[Note]:
    """List the notes that contain these words."""
    return notes.search(words)


@post("/notes", mcp_tool=True)
async def add_note(data: JSONBody[Draft], notes: NamedDependency[Notes]) -> Note:
    """Write a new note."""
    return found(await notes.add(data))


@put("/notes/{note_id:int}", mcp_tool=True)
async def replace_note(note_id: FromPath[int], data: JSONBody[Draft], notes: NamedDependency[Notes]) -> Note:
    """Replace a note's title and text."""
    return found(await notes.replace(note_id, data))


# What only MCP can do, with the same dependency.


class Confirmation(BaseModel):
    sure: bool


@server.tool
async def delete_note(note_id: int, notes: Notes, ctx: Context) -> str:
    """Delete a note, if the user agrees."""
    if (note := notes.find(note_id)) is None:
        raise ToolError(f"There is no note {note_id}")
    answer = await ctx.elicit(f"Delete {note.title!r}?", Confirmation)
    if answer.action != "accept" or not answer.content.sure:
        return "kept"
    await notes.delete(note_id)
    return "deleted"


@server.resource("notes://all")
async def all_notes(notes: Notes) -> list[Note]:
    return notes.search("")


@server.resource("notes://note/{note_id}")
async def one_note(note_id: int, notes: Notes) -> Note | None:
    return notes.find(note_id)


app = Litestar(
    [search_notes, add_note, replace_note],
    dependencies={"notes": Provide(provide_notes)},
    plugins=[MCPPlugin(server)],
)
