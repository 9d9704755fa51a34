"""Specializes a template to one shape of conversation, so that rows of that shape need no Jinja.

The template runs once on a stand-in, whose texts are placeholders. Whenever it looks at such a text, as in
`'?' in message.content`, what it found is recorded as a *guard*, much as `torch.compile` does. A row for which all
guards hold takes the same path through the template, so its text is the stand-in's with its own values filled in.

In: a `Template`, the stand-in's values, and the renderings that were made of it. Out: a `Specialized`, or `None` if
the template does something that cannot be recorded. `tracer.Tracer` is the way in.

It may import `chat.template` and the top-level errors. It knows nothing of roles, answers or tokens.
"""
