"""The settings of the dashboard. Every setting is declared once, and its flag is generated from that."""

import os
import warnings
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

import msgspec

from dashtrain.errors import ArgumentError, DashtrainWarning

StorePath: TypeAlias = str | os.PathLike[str]

_TRUE_WORDS = ("true", "1", "yes", "on")
_FALSE_WORDS = ("false", "0", "no", "off")


def is_url(store: object) -> bool:
    """Return whether this store is the URL of a server, rather than the path of a file."""
    return isinstance(store, str) and store.lstrip().lower().startswith(("http://", "https://"))


def choose_store(store: StorePath | None) -> StorePath:
    """Return the store that was given. The default is `DASHTRAIN_STORE`, and then `./dashtrain.db`."""
    if store is None:
        return os.environ.get("DASHTRAIN_STORE") or "dashtrain.db"
    return store


def store_path(store: StorePath | None) -> Path:
    """Return the absolute path of a store, or of the default store."""
    store = choose_store(store)
    if not isinstance(store, str | os.PathLike) or not os.fspath(store) or "\0" in os.fspath(store):
        raise ArgumentError(f"store must be the path of a file, such as 'runs.db', not {store!r}.")
    if is_url(store):
        raise ArgumentError(
            "This needs a store's file, not a server's address. Give a path, such as runs.db."
        )
    return Path(store).expanduser().resolve()


def _between(lowest: float, highest: float) -> msgspec.Meta:
    return msgspec.Meta(ge=lowest, le=highest, description=f"a number from {lowest} to {highest}")


def _matching(pattern: str, description: str) -> msgspec.Meta:
    return msgspec.Meta(pattern=rf"\A(?:{pattern})\Z", description=description)


# A description completes the error message "NAME must be ...".
_SWITCH = msgspec.Meta(description="true or false")
_TEXT = _matching(".*", "text")
_HOST = _matching(".+", "a name or an address")
_URL_PATH = _matching(r"/?([A-Za-z0-9_~@%-][A-Za-z0-9_.~@%-]*(/|$))*", "a path, such as /team/")
_NETWORKS = _matching(".*", "addresses or networks, such as 127.0.0.1,10.0.0.0/8")
_HEADER_NAME = _matching("[A-Za-z0-9-]*", "a header's name, such as X-Forwarded-User")
_ROLE = _matching("viewer|writer|admin", "viewer, writer or admin")
_SITES = _matching("[A-Za-z0-9:/*., -]*", "sites, such as https://wiki.example.org")


def _setting(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Says how the dashboard is served and drawn.

    Every setting is also a flag, such as `--max-chart-points`, and an environment variable, such as
    `DASHTRAIN_MAX_CHART_POINTS`. A number or a switch may be given as text, such as "8050" or "yes". Where
    several values are allowed, give a list or separate them with commas.

    Args:
        host: The host name or IP address to listen on.
        port: The port to listen on. With 0, a free port is chosen.
        max_chart_points: The number of buckets in a curve, from 10 to 100,000. The lowest and the highest
            value of every bucket are drawn. An invalid value gives a warning, and the default is used.
        poll_seconds: How often an open page asks for new data, from 0.1 to 3,600 seconds.
        system_window_seconds: How much history the system page shows at first.
        rules: Rules to turn off or thresholds to change, such as "dead_units=off,saturation=0.9".
        url_prefix: The URL path under which a reverse proxy serves the dashboard, such as "/team/".
        auth: Whether users must sign in. By default they must if `host` is not a loopback address, or if
            `user_header` is set.
        read_only: Whether to refuse batches from jobs and every other change.
        allowed_hosts: The host names that the server accepts in addition to localhost. "*" allows any.
        trusted_proxies: The IP addresses or networks of the proxies whose headers are trusted.
        user_header: The header in which a trusted proxy names the user, for single sign-on.
        user_role: The role of the users that a proxy names: "viewer", "writer" or "admin".
        admin_users: The users named by a proxy who are admins.
        request_log: Whether to log every request. By default, requests are logged if users must sign in.
        frame_ancestors: Other sites that may show the dashboard in a frame.
        max_batch_mb: The size limit for one batch in MiB, both before and after decompression.
        max_media_mb: The limit on the stored media of one session, in MiB. With 0, no media are stored.

    Raises:
        ArgumentError: A value is invalid, or `user_header` is set without `trusted_proxies` or with
            `auth=False`.

    Example:
        ```python
        settings = dashtrain.Settings(url_prefix="/team/", auth=True, poll_seconds=5)
        app = dashtrain.create_app("runs.db", settings)
        ```
    """

    host: Annotated[str, _HOST] = _setting("127.0.0.1", "Host name or IP address to listen on.")
    port: Annotated[int, _between(0, 65535)] = _setting(8050, "Port to listen on; 0 picks a free one.")
    max_chart_points: Annotated[int, _between(10, 100_000)] = _setting(
        512, "Buckets per curve. The lowest and highest value of each bucket are drawn."
    )
    poll_seconds: Annotated[float, _between(0.1, 3600)] = _setting(1.0, "How often a page asks for new data.")
    system_window_seconds: Annotated[int, _between(1, 10**9)] = _setting(
        300, "History that the system page shows at first."
    )
    rules: str = _setting("", "Rules to mute or thresholds to change, such as dead_units=off,saturation=0.9.")
    url_prefix: Annotated[str, _URL_PATH] = _setting(
        "/", "The URL path under which a proxy serves it, such as /team/."
    )
    auth: Annotated[bool | None, _SWITCH] = _setting(
        None, "Whether to require sign-in. By default it is required unless the host is loopback."
    )
    read_only: Annotated[bool, _SWITCH] = _setting(False, "Refuse batches and every other change.")
    allowed_hosts: Annotated[str, _TEXT] = _setting(
        "", "Host names to accept besides localhost, with commas; * for any."
    )
    trusted_proxies: Annotated[str, _NETWORKS] = _setting(
        "", "IP addresses or networks of proxies whose headers are trusted."
    )
    user_header: Annotated[str, _HEADER_NAME] = _setting(
        "", "The header in which a trusted proxy names the user, for single sign-on."
    )
    user_role: Annotated[str, _ROLE] = _setting("viewer", "The role of the users that a proxy names.")
    admin_users: Annotated[str, _TEXT] = _setting(
        "", "The users named by a proxy who are admins, with commas."
    )
    request_log: Annotated[bool | None, _SWITCH] = _setting(
        None, "Whether to log each request. By default they are logged when sign-in is on."
    )
    frame_ancestors: Annotated[str, _SITES] = _setting(
        "", "Other sites that may show the dashboard in a frame, with commas."
    )
    max_batch_mb: Annotated[int, _between(1, 1024)] = _setting(
        32, "The size limit for a batch in MiB, compressed or not."
    )
    max_media_mb: Annotated[int, _between(0, 10**9)] = _setting(
        10240, "The limit on one session's media in MiB. Over it, older steps are thinned out."
    )

    def __post_init__(self) -> None:
        for setting in fields(Settings):
            value = getattr(self, setting.name)
            if setting.name == "rules":
                # The rules need NumPy, which the start of `dashtrain run` should not load.
                from dashtrain.diagnosis.choices import parse_choices

                parse_choices(value)
                continue
            try:
                value = _convert(setting.name, value, setting.type)
            except ArgumentError as error:
                if setting.name != "max_chart_points":
                    raise
                # DL4J uses its default in this case, and start-up scripts written for DL4J rely on that.
                warnings.warn(f"{error} Using {setting.default}.", DashtrainWarning, stacklevel=3)
                value = setting.default
            object.__setattr__(self, setting.name, value)  # A frozen dataclass refuses plain assignment.

        path = self.url_prefix.strip("/")
        object.__setattr__(self, "url_prefix", f"/{path}/" if path else "/")
        if self.user_header and (not self.proxies or self.auth is False):
            raise ArgumentError(
                "user_header needs trusted_proxies, and sign-in on. Else anyone could be any user."
            )

    @classmethod
    def _from_environment(cls) -> "Settings":
        """Return the settings from the `DASHTRAIN_` variables. An empty variable counts as not set."""
        values: dict[str, Any] = {}
        for setting in fields(cls):
            if text := os.environ.get(f"DASHTRAIN_{setting.name.upper()}"):
                values[setting.name] = text
        return cls(**values)

    @property
    def needs_sign_in(self) -> bool:
        """Whether a request needs a token, a sign-in cookie or a user named by a proxy."""
        if self.auth is not None:
            return self.auth
        return bool(self.user_header) or not is_loopback(self.host)

    @property
    def is_private(self) -> bool:
        """Whether the dashboard's only protection is that other machines cannot reach it."""
        return is_loopback(self.host) and not self.needs_sign_in

    @property
    def logs_requests(self) -> bool:
        """Whether every request is logged."""
        return self.needs_sign_in if self.request_log is None else self.request_log

    @cached_property
    def proxies(self) -> list[IPv4Network | IPv6Network]:
        """The networks in `trusted_proxies`."""
        return _parse_networks(self.trusted_proxies)

    @property
    def hosts(self) -> list[str]:
        """The names in `allowed_hosts`, in lower case."""
        return _split_list(self.allowed_hosts.lower())

    @property
    def admins(self) -> list[str]:
        """The names in `admin_users`."""
        return _split_list(self.admin_users)


@lru_cache(maxsize=16)  # Every request asks this several times, about the same few hosts.
def is_loopback(host: str) -> bool:
    """Return whether this host name or IP address means the local machine."""
    with suppress(ValueError):
        return parse_ip_address(host).is_loopback
    return host.lower() == "localhost" or host.lower().endswith(".localhost")


def parse_ip_address(text: str) -> IPv4Address | IPv6Address:
    """Return the IP address, or raise `ValueError`. An IPv4 address in IPv6 form is returned as IPv4."""
    address = ip_address(text)
    if isinstance(address, IPv6Address) and address.ipv4_mapped is not None:
        return address.ipv4_mapped
    return address


def _convert(name: str, value: Any, annotation: Any) -> Any:
    """Return the value as the setting's type. Raise `ArgumentError` if it is outside the type's limits."""
    base_type, limits = get_args(annotation)
    try:
        converted = msgspec.convert(_coerce(value, base_type), annotation)
        if limits is _NETWORKS:
            _parse_networks(converted)
    except (msgspec.ValidationError, TypeError, ValueError, OverflowError):
        raise ArgumentError(f"{name} must be {limits.description}, not {value!r}.") from None
    return converted


def _coerce(value: Any, base_type: Any) -> Any:
    """Rewrite the forms that msgspec does not accept, such as NumPy's numbers, "yes", or a list of names."""
    if base_type in (int, float):
        return base_type(value)
    if base_type is str:
        return ",".join(value) if isinstance(value, list | tuple) else value
    word = str(value).lower()
    if word in _TRUE_WORDS + _FALSE_WORDS:
        return word in _TRUE_WORDS
    return value


def _parse_networks(text: str) -> list[IPv4Network | IPv6Network]:
    return [ip_network(network, strict=False) for network in _split_list(text)]


def _split_list(text: str) -> list[str]:
    return text.replace(",", " ").split()
