"""The names that AAPM TG-263 gives the usual organs at risk, and what else clinics call them."""

import difflib
import functools
import re
import unicodedata

from atlasfuse.core.sides import Side, split_side

# Each name, a star if it takes a side, and its other spellings. The order of words does not matter.
_NAMES = """
A_Aorta: aorta | A_Carotid*: carotid, carotid artery, carotis | A_LAD: lad | A_Pulmonary: pulmonary artery
Atrium*: | Ventricle*: | V_Venacava_I: ivc, inferior vena cava | V_Venacava_S: svc, superior vena cava
Heart: herz, coeur, hart, cuore, corazon | Pericardium: | Lung*: lunge, poumon, long, polmone, pulmon
Lungs: both lungs, total lung, lungen, poumons | Trachea: trachee, traquea | Bronchus*: | Carina:
Esophagus: oesophagus, osophagus, oesophage, esofago, slokdarm | Breast*: mamma, sein | Chestwall*:
BrachialPlex*: brachial plexus, plexus brachialis | Brain: whole brain, gehirn, hirn, cerveau, encephale
Brainstem: hirnstamm, tronc cerebral, hersenstam | Cerebellum: kleinhirn, cervelet | Hippocampus*:
Lobe_Temporal*: | Pituitary: hypophysis, hypophyse | OpticChiasm: chiasm, chiasma, optic chiasma
OpticNrv*: optic nerve, opt nerve, sehnerv, nerf optique, opticus, n opticus | Retina*: | Cornea*:
Eye*: eyeball, globe, eye globe, auge, oeil, oog | Lens*: eye lens, linse, cristallin | Cochlea*: cochlee
Glnd_Lacrimal*: | Parotid*: parotis, parotide, parotida | Parotids: | Glnd_Subling*: sublingual
Glnd_Submand*: submandibular, submandibularis, smg | Glnd_Thyroid: schilddruse, thyroide, schildklier
Bone_Mandible: mandibula, mandibule, unterkiefer | Bone_Hyoid: | Joint_TM*: tmj, temporomandibular joint
Cavity_Oral: mundhohle, cavite buccale, mondholte | Lips: lippen, levres | Tongue: zunge, langue
Larynx: kehlkopf | Larynx_SG: supraglottic larynx, supraglottis | Glottis: | Pharynx: | Cricopharyngeus:
Musc_Constrict: constrictors, pharyngeal constrictors, pcm | Musc_Masseter*: masseter
Musc_Constrict_S: superior constrictor, pcm sup | Musc_Constrict_M: middle constrictor, pcm mid
Musc_Constrict_I: inferior constrictor, pcm inf | Musc_Sclmast*: sternocleidomastoid, scm
SpinalCord: cord, myelon, myelum, ruckenmark, moelle, moelle epiniere, medulla spinalis, midollo
SpinalCanal: spinalkanal, canal medullaire | CaudaEquina: cauda | Liver: leber, foie, lever, fegato, higado
Spleen: milz, rate, milt | Stomach: magen, estomac, maag | Pancreas: pankreas | Gallbladder: | Duodenum:
Kidney*: niere, rein, nier, rene, rinon | Kidneys: both kidneys | Glnd_Adrenal*: | Ureter*: | Urethra:
Bowel_Small: small intestine, dunndarm | Bowel_Large: large intestine | Bowel: darm | Colon:
Bag_Bowel: | Spc_Bowel: bowel space | Colon_Sigmoid: sigmoid, sigma | Rectum: rektum, recto, retto
Canal_Anal: analkanal | Bladder: urinary bladder, blase, harnblase, vessie, blaas, vescica, vejiga
Prostate: prostata | SeminalVes*: seminal vesicle, seminal vesicles, samenblasen | Uterus: | Vagina:
PenileBulb: bulb, bulbus | Ovary*: | Testis*: | Femur*: | Humerus*: | Sacrum: | Skin: haut, peau
Femur_Head*: femoral head, fem head, huftkopf, femurkopf, tete femorale | Body: external, korper
"""
_FILLERS = frozenset(("gland", "glnd", "gl", "glandula", "bone", "oar", "of", "the"))


def _keys(rest: str) -> list[str]:
    plain = "".join(c for c in unicodedata.normalize("NFKD", rest) if not unicodedata.combining(c))
    words = re.findall(r"[^\W_]+|[+&]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", plain).casefold())
    words = [word for word in words if word not in _FILLERS]
    return ["".join(words), "".join(sorted(words))]


@functools.cache
def _by_key() -> dict[str, str]:
    entries = [entry.partition(":") for entry in re.split(r"[|\n]", _NAMES.strip())]
    return {
        key: name.strip()
        for name, _, others in entries
        for spelling in (name, *others.split(","))
        for key in _keys(spelling)
        if key
    }


@functools.cache
def standard_name(name: str, side: Side = "") -> str | None:
    """TG-263's name for an organ, if it is known here. `side` serves where the name gives none.

    >>> [standard_name(name) for name in ("Lt Parotid Gland", "Myelon", "Oesophagos", "Parotid_PRV")]
    ['Parotid_L', 'SpinalCord', 'Esophagus', None]
    """
    own, rest = split_side(name)
    known, keys = _by_key(), _keys(rest)
    # A slip of the finger changes a letter. It adds nothing, as the W of a wall, PRV or 5mm would.
    alike = [key for key in known if len(key) > 6 and abs(len(key) - len(keys[0])) <= 1]
    alike = [key for key in alike if key[0] == keys[0][:1] and key != keys[0][:-1]]
    keys += difflib.get_close_matches(keys[0], alike, 1, 0.88) if rest.replace(" ", "").isalpha() else []
    found = next((known[key] for key in keys if key in known), None)
    if found is None or (own and not found.endswith("*")):
        return None
    return with_side(found[:-1], own or side) if found.endswith("*") else found


def with_side(rest: str, side: Side) -> str:
    return f"{rest}_{side[0].upper()}" if side else rest
