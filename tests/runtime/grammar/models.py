"""Pydantic models, each with a value that it accepts."""

import datetime
import decimal
import enum
import ipaddress
import uuid
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, HttpUrl


class Color(enum.Enum):
    RED = "red"
    GREEN = 'gr"een'
    BLUE = "青"


class Level(enum.IntEnum):
    LOW = -1
    HIGH = 10


class Address(BaseModel):
    street: str = Field(min_length=2, max_length=12)
    zip: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    floor: int | None = Field(None, ge=-2, lt=120)


class Person(BaseModel):
    name: str = Field(description="In full")
    age: int = Field(ge=0, le=150)
    height: float = Field(gt=0.3, lt=2.75)
    color: Color = Color.RED
    level: Level | None = None
    addresses: list[Address] = Field(min_length=1, max_length=3)
    nickname: str | None = Field(None, max_length=5)


class Tree(BaseModel):
    value: int = Field(multiple_of=5, ge=-100)
    children: list["Tree"] = Field([], max_length=2)


class Cat(BaseModel):
    lives: int = 9
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog", "puppy"]
    lives: int = 1


class Home(BaseModel):
    model_config = ConfigDict(extra="forbid")
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]
    visitor: Cat | Address | int | None


class Collections(BaseModel):
    model_config = ConfigDict(extra="allow")
    pair: tuple[int, bool]
    scores: dict[str, Annotated[float, Field(ge=0, le=1)]] = Field(min_length=1, max_length=3)
    by_color: dict[Color, bool]
    by_code: dict[Annotated[str, Field(pattern="^[A-Z]{2}$")], int]
    colors: set[Color]
    anything: Any


class Formats(BaseModel):
    at: datetime.datetime
    on: datetime.date
    time: datetime.time
    took: datetime.timedelta
    id: uuid.UUID
    host: ipaddress.IPv4Address | ipaddress.IPv6Address
    price: decimal.Decimal
    step: float = Field(multiple_of=0.25, le=10)
    code: str = Field(pattern="^[a-z ]+$", min_length=3, max_length=20)


class Link(BaseModel):
    url: HttpUrl


ADDRESS = {"street": 'é "x"\n😀', "zip": "12345-6789", "floor": None}
EXAMPLES = {
    Person: {"name": "", "age": 150, "height": 1.8, "color": 'gr"een', "addresses": [ADDRESS] * 3},
    Tree: {"value": -100, "children": [{"value": 0, "children": []}, {"value": 12345}]},
    Home: {"pets": [{"kind": "cat"}, {"kind": "puppy", "lives": 2}], "visitor": ADDRESS},
    Collections: {
        "pair": [-7, True],
        "scores": {"a": 1, "b": 2.5e-07},
        "by_color": {"青": False},
        "by_code": {"DE": 49},
        "colors": ["青", "red"],
        "anything": [{"a": [None, {}]}, -1e30],
        "more": "x",
    },
    Formats: {
        "at": "2024-02-29T23:59:59.5+01:00",
        "on": "2000-02-29",
        "time": "00:00:00Z",
        "took": "P1DT2H",
        "id": "123e4567-e89b-12d3-a456-426614174000",
        "host": "fe80::1",
        "price": "12.50",
        "step": -3.75,
        "code": "a b c",
    },
    Link: {"url": "https://example.com/a?b=c%20d#e"},
}
