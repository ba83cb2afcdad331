"""An application with most of what Litestar offers. Its tests also load it with postponed annotations."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any

from litestar import Controller, Litestar, Request, get, post
from litestar.config.compression import CompressionConfig
from litestar.config.cors import CORSConfig
from litestar.config.csrf import CSRFConfig
from litestar.di import NamedDependency, Provide
from litestar.dto import DataclassDTO, DTOConfig, DTOData
from litestar.exceptions import PermissionDeniedException
from litestar.middleware.session.server_side import ServerSideSessionConfig
from litestar.params import FromPath, FromQuery, HeaderParameter, JSONBody
from litestar.security.jwt import JWTAuth
from litestar.security.session_auth import SessionAuth
from pydantic import BaseModel

from duplex_mcp import Context, Server
from duplex_mcp.litestar import MCPPlugin


@dataclass
class User:
    id: str


@dataclass
class Item:
    name: str
    owner: str
    cost: int = 3


class Sure(BaseModel):
    sure: bool


class NewItem(DataclassDTO[Item]):
    config = DTOConfig(include={"name"})


class PublicItem(DataclassDTO[Item]):
    config = DTOConfig(exclude={"cost"})


class Basket:
    def __init__(self, me: NamedDependency[User], till: NamedDependency[str]) -> None:
        self.label = f"{me.id} at {till}"


class Till:
    async def __call__(self, city: Annotated[str, HeaderParameter(name="X-City")] = "Oslo") -> AsyncIterator[str]:
        yield city


async def me(request: Request[User, Any, Any]) -> User:
    return request.user


async def limit(size: FromQuery[int] = 10) -> int:
    return size


def only_ada(connection, _):
    if connection.user.id != "ada":
        raise PermissionDeniedException("Only Ada")


class Items(Controller):
    path = "/items"
    return_dto = PublicItem
    dependencies = {"limit": Provide(limit)}  # noqa: RUF012

    @post(dto=NewItem, guards=[only_ada], mcp_tool=True)
    async def add_item(self, data: JSONBody[DTOData[Item]], me: NamedDependency[User]) -> Item:
        return data.create_instance(owner=me.id)

    @get("/{name:str}", mcp_tool=True)
    async def find_items(
        self, name: FromPath[str], limit: NamedDependency[int], me: NamedDependency[User]
    ) -> list[Item]:
        return [Item(name, me.id)] * limit


jwt = JWTAuth[User](retrieve_user_handler=lambda token, _: User(token.sub), token_secret="s" * 32, exclude=["/login"])
sessions = SessionAuth[User, Any](
    retrieve_user_handler=lambda session, _: User(session["name"]),
    session_backend_config=ServerSideSessionConfig(),
    exclude=["/login"],
)


@get("/login/{name:str}")
async def log_in(name: FromPath[str], request: Request[Any, Any, Any]) -> str:
    if "session" in request.scope:
        request.set_session({"name": name})
    return jwt.create_token(name)


def build(login: str) -> Litestar:
    server = Server("shop")

    @server.tool
    async def pay(basket: NamedDependency[Basket], ctx: Context, tip: int | None = None) -> str:
        answer = await ctx.elicit("Pay?", Sure)
        return f"{basket.label}: {answer.action}"

    return Litestar(
        [Items, log_in],
        plugins=[MCPPlugin(server)],
        dependencies={"me": Provide(me), "till": Provide(Till()), "basket": Provide(Basket, sync_to_thread=False)},
        on_app_init=[(jwt if login == "jwt" else sessions).on_app_init],
        compression_config=CompressionConfig("gzip"),
        cors_config=CORSConfig(allow_origins=["https://shop.example.com"]),
        csrf_config=CSRFConfig("secret"),
        logging_config=None,
    )
