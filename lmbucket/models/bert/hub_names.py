"""The names that all families of encoders in transformers share."""

from lmbucket.models.bert.runner import output_part

EMBEDDING_NAMES = {
    "word_embedding": "embeddings.word_embeddings.",
    "position_embedding": "embeddings.position_embeddings.",
    "embedding_norm": "embeddings.LayerNorm.",
}
WORD_HEAD_PARTS = ("head_transform", "head_norm", "decoder")
NEXT_SENTENCE_PART = output_part("next_sentence").name
WORD_TABLE = "embeddings.word_embeddings.weight"
POSITION_TABLE = "embeddings.position_embeddings.weight"
SEGMENT_TABLE = "embeddings.token_type_embeddings.weight"
BODY_PREFIXES = (
    "embeddings.",
    "encoder.",
    "transformer.",
    "pooler.",
)  # how its tensors' names begin
