"""This package turns text and chats into token ids, and token ids back into bytes."""
