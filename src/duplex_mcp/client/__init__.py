"""The client, for servers of both eras."""

from duplex_mcp.client.auth import Auth
from duplex_mcp.client.callbacks import ClientExtension, current_server_name
from duplex_mcp.client.client import Client
from duplex_mcp.client.config import ConfigError, HostConfig, ServerConfig, read_config
from duplex_mcp.client.group import ClientGroup
from duplex_mcp.client.parsing import InvalidEntriesError
from duplex_mcp.client.rpc import Message
from duplex_mcp.client.skills import SkillVerificationError
from duplex_mcp.client.sync import SyncClient
from duplex_mcp.client.watch import Change
from duplex_mcp_types.skills import Skill, SkillResource

__all__ = [
    "Auth",
    "Change",
    "Client",
    "ClientExtension",
    "ClientGroup",
    "ConfigError",
    "HostConfig",
    "InvalidEntriesError",
    "Message",
    "ServerConfig",
    "Skill",
    "SkillResource",
    "SkillVerificationError",
    "SyncClient",
    "current_server_name",
    "read_config",
]
