FORMATS = dict.fromkeys(["openai","responses","anthropic","gemini","vertex","cloudcode"])
