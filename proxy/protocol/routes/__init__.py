"""What differs between the engines' routes: length fields, events, usage and errors."""

from proxy.protocol.routes.base import Pooling, Route, Tokenizer
from proxy.protocol.routes.completions import Completions, Generate
from proxy.protocol.routes.messages import CountTokens, Messages
from proxy.protocol.routes.responses import Responses

DETOKENIZE = Tokenizer("/detokenize")

ROUTES: tuple[Route, ...] = (
    Completions("/v1/chat/completions"),
    Completions("/v1/completions"),
    Responses("/v1/responses"),
    Messages("/v1/messages"),
    Generate("/inference/v1/generate"),
    CountTokens("/v1/messages/count_tokens"),
    DETOKENIZE,
    Tokenizer("/tokenize"),
    *map(Pooling, ("/v1/embeddings", "/score", "/v1/score")),
    *map(Pooling, ("/rerank", "/v1/rerank", "/v2/rerank")),
)
