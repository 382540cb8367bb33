"""The user's own W&B settings, as its client reads them: from `wandb login`, `wandb offline` and the environment."""

from dataclasses import dataclass
from urllib.parse import urlparse


@dataclass
class Account:
    host: str = ""
    mode: str | None = None
    project: str | None = None
    entity: str | None = None
    # Why nothing can be sent, such as a missing key.
    obstacle: str | None = None


def api_key() -> str | None:
    import wandb
    from wandb.sdk.lib.wbauth import read_netrc_auth

    settings = wandb.setup().settings
    return settings.api_key or read_netrc_auth(host=settings.base_url)


def read_account() -> Account:
    """It starts W&B's service, and sends nothing."""
    import wandb

    settings = wandb.setup().settings
    obstacle = None if api_key() or settings.identity_token_file else "no API key is configured"
    return Account(urlparse(settings.base_url).netloc, settings.mode, settings.project, settings.entity, obstacle)
