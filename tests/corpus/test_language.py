from hdlflow.corpus import language

ENGLISH = "Banks lend less to small firms when the central bank raises its interest rate"
GERMAN = "Die Löhne junger Arbeitnehmer sinken noch jahrelang nach einer schweren Wirtschaftskrise"


def test_detect_foreign_languages_keeps_order_across_processes(monkeypatch):
    monkeypatch.setattr(language, "_MIN_TEXTS_FOR_PROCESSES", 2)
    monkeypatch.setattr(language, "_BATCH_SIZE", 2)
    texts = [ENGLISH, ENGLISH, GERMAN]
    assert language.detect_foreign_languages(texts, len(texts), "en") == [None, None, "de"]
