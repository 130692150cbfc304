"""Made-up Swedish articles, which share their words but few of their phrases."""

import random

BANNER = "Vi använder kakor för att ge dig en bättre upplevelse. Godkänn alla kakor."

_CLAUSE_PARTS = [
    "läraren,bonden,flickan,grannen,läkaren,författaren,regeringen,sjömannen,föreningen,kungen",
    "köpte,målade,sålde,hämtade,lagade,ritade,letade efter,berättade om,frågade om,tänkte på",
    "en gammal,en vacker,en mörk,en trasig,någon liten,sin första,vår egen,en ovanlig,en tung",
    "båt,stuga,klocka,cykel,kyrka,tavla,väska,nyckel,vägg,dörr,fågel,häst",
    "vid sjön,på torget,under hösten,efter kriget,från skogen,utanför byn,före jul,i går",
]


def swedish_articles(seed, count=20):
    """Return articles of about 200 words."""
    rng = random.Random(seed)

    def clause():
        return " ".join(rng.choice(part.split(",")) for part in _CLAUSE_PARTS)

    def sentence():
        return f"{clause()}, {rng.choice(['och', 'men', 'eftersom'])} {clause()}.".capitalize()

    return [" ".join(sentence() for _ in range(13)) for _ in range(count)]
