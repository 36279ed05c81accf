"""Text to feed to models: queries, titles and passages, in the mix of lengths that a search index sees."""

SENTENCES = (
    "How long should I boil an egg?",
    "The ferry leaves the harbour at seven, and reaches the northern islands a little before noon.",
    "Thanks, that worked.",
    "Because the river had frozen early that year, the barges stayed in the upper town until March, and the "
    "price of coal in the villages downstream had doubled by the time the first of them got through.",
    "Cheap flights to Lisbon in October",
    "Our return policy lets you send back any unused item within thirty days of delivery.",
    "The committee will meet again on Thursday to discuss the budget.",
    "She opened the window and listened to the rain.",
    "Plants turn light, water and carbon dioxide into sugar, and release the oxygen that is left over "
    "through small pores on the underside of their leaves.",
    "Why is my laptop so slow after the update?",
    "The defender was sent off in the second half, but the home side held on to win by a single goal.",
    "Reset my password",
    "Whisk the eggs with the sugar until they are pale, fold in the flour a spoonful at a time, and bake "
    "the cake for about twenty-five minutes.",
    "Interest rates were left unchanged for the third month in a row.",
    "I ordered the blue jacket two weeks ago and was charged for it twice, but nothing has arrived, the "
    "tracking page still says that a label has been created, and nobody has answered either of the messages "
    "that I sent through the form on your website.",
    "What is the tallest mountain in Africa?",
    "The museum is closed on Mondays and on public holidays.",
    "A hash table finds a key in constant time on average, as long as it is never allowed to become too "
    "full.",
    "Two children are building a sandcastle near the water.",
    "Not as good as the first book.",
    "The tenant shall keep the premises in good repair, and shall not alter them or let any part of them to "
    "another person without the written consent of the landlord.",
    "Light snow is expected overnight, with clear skies by the morning.",
    "Best way to remove a coffee stain from wool",
    "Although the trial was small, patients who walked for half an hour each day slept better than those "
    "who did not.",
    "Can you move our call to Friday afternoon?",
    "The old bridge was built of local stone and has carried traffic for more than three hundred years.",
    "Battery life is excellent, but the screen is hard to read outdoors.",
    "When the lighthouse was automated, the last keeper moved to a cottage on the mainland, from whose "
    "kitchen he could still see the beam, and for the rest of his life he wrote down each evening the "
    "minute at which it came on.",
    "Where do swallows go in winter?",
    "The new line will connect the airport to the city centre in under twenty minutes.",
    "He tuned the violin, waited for the hall to fall silent, and began to play.",
    "Please restart the server once the backup has finished, and let the team know if any job fails.",
)
